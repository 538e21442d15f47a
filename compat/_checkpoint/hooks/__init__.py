"""State-dict hooks, as methods that are set on each module.

torch's own hooks would come too late: a TE module with quantised weights unpickles its
`_extra_state` before them, and transformers calls `set_extra_state` itself.
"""
