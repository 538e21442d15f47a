- id: compat-check
  name: compat check
  description: Finds code that fails on some release of Transformer Engine, transformers or PEFT
  entry: compat check
  language: python
  types_or: [python, jupyter]
  require_serial: true
