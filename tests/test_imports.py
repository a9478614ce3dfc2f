"""No two files import each other in a circle, even under TYPE_CHECKING or inside a function."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("watcher", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "watcher.delivery.queue" in imports["watcher.delivery.lending"]
    graphlib.TopologicalSorter(imports).prepare()
