"""The file formats. Nothing here needs TE or a GPU, and nothing that a file names is imported."""
