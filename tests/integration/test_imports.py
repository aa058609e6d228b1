import graphlib

import grimp


def test_modules_have_no_import_cycle():
    """import-linter compares siblings, so it misses a cycle through a package's own `__init__`."""
    graph = grimp.build_graph("feint", cache_dir=None)  # with TYPE_CHECKING and function-level imports
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle
