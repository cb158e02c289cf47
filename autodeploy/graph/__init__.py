"""Reading and editing autodeploy's FX graphs.

Every graph is functional, apart from the caches of stateful ops. Each node carries a fake tensor
in `meta["val"]` whose only symbolic size counts tokens, and each weight is a `get_attr` node
with its recipe in `meta["recipe"]`.
"""
