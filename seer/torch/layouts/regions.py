"""A call of a module that a recording has proved replayable, from that proof to its program."""

from dataclasses import dataclass, replace

from torch import nn

from seer.core.errors import SeerError
from seer.torch import cuda, dispatch, failures, ownership
from seer.torch.calls import Sizes
from seer.torch.layouts import trials
from seer.torch.layouts.forms import Form
from seer.torch.layouts.graph import Graph, Operation, Value, packed_strides
from seer.torch.layouts.guard import Guard
from seer.torch.layouts.planning import Plan, Prices, convolutions_of, make_plan, possible_forms
from seer.torch.layouts.program import Program, write_program
from seer.torch.layouts.substitutes import substituted
from seer.torch.selector import EngineSelector


@dataclass(frozen=True)
class RegionRow:
    """What was decided for the calls of one module with one kind of input."""

    layer: str
    input_size: Sizes
    convolutions: int
    channels_last: int = 0
    """How many of those convolutions seer has moved to channels-last."""
    conversions: int = 0
    time_us: float | None = None
    """The device time of its operators and conversions under the best plan, each timed alone."""
    pytorch_us: float | None = None
    basis: str | None = None
    reason: str = ""
    """Why it runs as PyTorch would run it."""
    is_compiled: bool = False
    """A compiled graph is named by the layer of its first convolution."""


class Region:
    """It has a graph until it is planned, and then a program if that gains.

    Without either, the module runs its own code. Without a guard, it does so whatever changes.
    """

    def __init__(self, row: RegionRow, guard: Guard | None, graph: Graph | None = None) -> None:
        self.row, self.guard, self.graph = row, guard, graph
        self.program: Program | None = None
        self.plan: Plan | None = None

    def decide(self, selector: EngineSelector) -> None:
        """Plan the graph. This is done before a call, when the last one's tensors are free."""
        graph, self.graph = self.graph, None
        try:
            reason = self._plan(graph, selector) if graph else ""
        except Exception as error:
            reason = failures.report(error)
        if reason:
            self.row, self.guard = replace(self.row, reason=reason), None
            self.program = None

    def _plan(self, graph: Graph, selector: EngineSelector) -> str:
        if not all(_may_be_viewed(value, graph) for value in graph.exposed_inputs):
            return "the gradient of an input could get other strides than PyTorch gives it"
        forms = {key: substituted(key, form) for key, form in possible_forms(graph).items()}
        self.row, self.plan = decided(self.row, graph, forms, selector, Prices)
        if self.plan and not self.row.reason:
            self.program = write_program(graph, self.plan.forms)
            for item in convolutions_of(list(self.plan.forms)):
                _forget_routes(item.module() if item.module else None, item.args[0].spec.sizes)
            dispatch.start_over()
        return self.row.reason


def _may_be_viewed(value: Value, graph: Graph) -> bool:
    """Return whether a replay can read an input through `with_contiguous_gradient`."""
    sizes, strides = value.spec[:2]
    return strides == packed_strides(sizes, range(len(sizes))) and not any(
        item.writes and item.results[0].storage is value.storage for item in graph.operations
    )


def decided(
    row: RegionRow,
    graph: Graph,
    forms: dict[Operation, Form],
    selector: EngineSelector,
    prices: type[Prices],
) -> tuple[RegionRow, Plan | None]:
    """Plan a graph, and fill in its row. The plan is to be followed unless that has a reason."""
    devices = {value.spec.device for item in forms for value in item.results}
    if not forms:
        return replace(row, reason="it has no convolution that could move to channels-last"), None
    if len(devices) > 1 or (device := trials.gpu_index(devices.pop())) is None:
        return replace(row, reason="its convolutions are not all on one GPU"), None
    try:
        with cuda.on_device(device), trials.Timer(selector, device).running() as timer:
            plan = make_plan(graph, forms, prices(timer))
    except SeerError as error:
        return replace(row, reason=str(error)), None
    figures = plan.figures
    times = {"time_us": figures.planned.device_us, "pytorch_us": figures.default.device_us}
    row = replace(row, **times, basis=min(timer.bases), reason=figures.refusal)  # type: ignore[arg-type]
    if not figures.refusal:
        moved = len(convolutions_of(list(plan.forms)))
        row = replace(row, channels_last=moved, conversions=figures.conversions)
    return row, plan


def _forget_routes(layer: nn.Module | None, input_size: Sizes) -> None:
    """Drop what a layer ran on before its region had a plan, so that the summary is current."""
    if layer is not None and (tag := ownership.tag_of(layer)):
        routes = tag.routes.items()
        tag.routes = {key: route for key, route in routes if route.call.input_size != input_size}
