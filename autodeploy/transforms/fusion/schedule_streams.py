from torch.fx import Node

from autodeploy.custom_ops import fork, join
from autodeploy.custom_ops.streams import enter_side_stream, leave_side_stream, wait_for_side_stream
from autodeploy.graph.nodes import value
from autodeploy.transforms import Job, Stage, register_pass


@register_pass(Stage.FUSION)
def schedule_streams(job: Job) -> None:
    """Launch each marked branch on the side stream, as early as its inputs allow.

    a = f(x); b, = join([g(fork(x))])
        ->  enter_side_stream; b = g(x); leave_side_stream; a = f(x); wait_for_side_stream

    On a CPU, or without this pass, the marks do nothing and the branches run in order.
    """
    if job.target.device.type != "cuda":
        return
    for start in job.calls_of(fork):
        _schedule(job, start)
        job.report.matches += 1


def _schedule(job: Job, start: Node) -> None:
    graph = job.module.graph
    step = graph.find_nodes(op="placeholder")[3]
    reached, queue = set(), list(start.users)
    while queue:
        node = queue.pop()
        reached.add(node)
        queue += () if node.target is join else node.users.keys() - reached
    *branch, end = sorted(reached)
    sources = (n for node in (start, *branch) for n in node.all_input_nodes if n is not start)
    inputs = list(dict.fromkeys(n for n in sources if n not in reached))

    def add(before: Node, target: object, example: object, *args: object) -> Node:
        with graph.inserting_before(before):
            node = graph.call_function(target, args)  # type: ignore[arg-type]
        node.meta = start.meta | {"val": example}
        return node

    main = max(inputs).next  # the first node of the main stream that runs beside the branch
    while main in branch or main is start:
        main = main.next
    entered = add(main, enter_side_stream, (value(start), None), step, inputs)
    x, stream = (job.edit.at(main).item(entered, index) for index in range(2))
    for node in branch:
        main.prepend(node)
    results = add(main, leave_side_stream, value(end), stream, end.args[0])
    job.edit.replace(end, add(end, wait_for_side_stream, value(end), step, results, inputs))
    job.edit.replace(start, x)
