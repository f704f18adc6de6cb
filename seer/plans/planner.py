"""Choose and build a problem's plan: trust the model of this GPU and cuDNN, and time any other."""

import functools
import math
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from seer.core.errors import InputError, SeerError, quoted
from seer.core.gpu_names import name_key, short_name
from seer.core.problem import Conv, with_resolved_dtype
from seer.cuda import cudnn
from seer.cuda.driver import NoDeviceMemoryError
from seer.cuda.gpus import find_gpu
from seer.plans.builder import CudnnHandle, EngineRefusedError, Plan, PlanBuilder, PlanConstraints
from seer.plans.pick_file import CUDNN, PYTORCH, PickFile, PickKey, SavedPick, default_path
from seer.plans.testbed import open_testbed
from seer.plans.tuning import HEURISTIC_ENGINES, Tuner
from seer.prediction import registry
from seer.prediction.lookup import nearest_model
from seer.prediction.model import Target
from seer.prediction.ranking import Constraints, Prediction, rank_problems, workspace_limit

Pick = str | Prediction


def _name(pick: Pick) -> str:
    return pick.candidate if isinstance(pick, Prediction) else pick


def _checked(picks: Pick | Iterable[Pick]) -> list[Pick]:
    listed = [picks] if isinstance(picks, str) or not isinstance(picks, Iterable) else list(picks)
    if not listed:
        raise InputError("there are no picks to build a plan from")
    for pick in listed:
        if not isinstance(pick, str | Prediction):
            raise InputError(f"a pick is an engine's name or a prediction, not {quoted(pick)}")
        if isinstance(pick, Prediction) and pick.level != "engine":
            raise InputError(f'{pick.candidate} is an algorithm: predict with level="engine"')
    return listed


def _first_plan(builder: PlanBuilder, picks: Sequence[Pick], basis: str = "") -> Plan:
    """Return the plan of the first pick that can run, or raise EngineRefusedError."""
    refusals = []
    for pick in picks:
        try:
            plan = builder.build(_name(pick))
        except EngineRefusedError as error:
            refusals.append(f"{_name(pick)}: {error}")
        else:
            plan.basis = basis or ("predicted" if isinstance(pick, Prediction) else "named")
            return plan
    cause = refusals[0] if refusals else "cuDNN lists no engine for the problem"
    raise EngineRefusedError(f"no pick can run ({len(refusals)} tried); {cause}")


class Planner:
    """A builder of plans for one GPU, which must be current in every thread that uses it."""

    def __init__(self, device: int = 0) -> None:
        gpu = find_gpu(device)
        cudnn.preload_dependencies()
        self._handle = CudnnHandle(gpu)
        self._target = Target(short_name(gpu.name), gpu.capability, self._handle.library.version)
        self._chosen: dict[PickKey, tuple[str, str]] = {}
        """The engine and basis of each problem that was timed or looked up, which then stay."""

    def plan(
        self,
        conv: Conv,
        picks: Pick | Iterable[Pick] | None = None,
        *,
        workspace: int | str | None = None,
        deterministic: bool = False,
    ) -> Plan:
        """Return a plan within the workspace limit. Raises `SeerError` if no engine can run.

        Picks are engines, as names or as predictions, and by default the nearest model's. The first
        that can run is taken, unless they were predicted for another GPU or cuDNN. Then the pick
        file decides, or else the best few are timed beside cuDNN's own, and the winner is saved.
        """
        if not isinstance(conv, Conv):
            raise InputError(f"plan takes a seer.Conv, not {quoted(conv)}")
        limit = workspace_limit(workspace)
        query = Constraints("engine", None, limit, deterministic)
        constraints = PlanConstraints(math.inf if limit is None else limit, bool(deterministic))
        problem = with_resolved_dtype(conv, self._handle.gpu.has_tf32)
        builder = PlanBuilder(self._handle, problem, constraints)
        if picks is not None:
            picks = _checked(picks)
            if all(map(self._is_trusted, picks)):
                return _first_plan(builder, picks)
            return self._verified_plan(builder, picks)
        (ranking,) = rank_problems(nearest_model(self._target), query, [problem], [()])
        if not ranking.model.proposes_for and not ranking.screened.extrapolated:
            with suppress(EngineRefusedError):
                return _first_plan(builder, ranking.of_all())
        return self._verified_plan(builder, ranking.of_all())

    @functools.cached_property
    def _gpu_names(self) -> set[str]:
        """The names under which models know this GPU."""
        name = self._handle.gpu.name
        return {name_key(name), *(name_key(m["gpu"]) for m in registry.models_of(name).values())}

    def _is_trusted(self, pick: Pick) -> bool:
        """Return whether a pick is a name, or a prediction of the model of this GPU and cuDNN."""
        return isinstance(pick, str) or (
            pick.cudnn_version == self._target.cudnn_version
            and name_key(pick.gpu) in self._gpu_names
        )

    def _verified_plan(self, builder: PlanBuilder, picks: Sequence[Pick]) -> Plan:
        limit, deterministic, _ = builder.constraints
        key = PickKey(
            gpu=self._target.gpu,
            cudnn_version=self._target.cudnn_version,
            problem=builder.problem,
            deterministic=deterministic,
            workspace_limit=int(limit) if limit < 1 << 63 else None,
            baseline=CUDNN,
        )
        if chosen := self._chosen.get(key):
            return _first_plan(builder, chosen[:1], chosen[1])
        try:
            plan = _first_plan(builder, self._saved_engines(key), "saved")
        except EngineRefusedError:
            listed = builder.heuristic_engines(HEURISTIC_ENGINES)
            try:
                plan = _first_plan(builder, listed, "heuristic")
            except EngineRefusedError:
                plan = _first_plan(builder, [*picks, *listed], "proposed")
            if not deterministic:
                try:
                    plan = self._timed_plan(builder, key, plan, picks, listed)
                except NoDeviceMemoryError:
                    return plan
        self._chosen[key] = plan.candidate, plan.basis
        return plan

    def _timed_plan(
        self,
        builder: PlanBuilder,
        key: PickKey,
        baseline: Plan,
        picks: Sequence[Pick],
        listed: Sequence[str],
    ) -> Plan:
        proposals = {
            p.candidate: p.time_us for p in picks if isinstance(p, Prediction) and p.time_us
        }
        with open_testbed(self._handle.gpu.ordinal, builder.problem, baseline) as testbed:
            tuner = Tuner(self._handle, builder, testbed)
            tuner.add_engines(pick for pick in picks if isinstance(pick, str))
            tuner.add_short_list(proposals, [name for name in listed if name != baseline.candidate])
            outcome = tuner.outcome()
        plan = outcome.plan if isinstance(outcome.plan, Plan) else baseline
        plan.basis = "measured"
        if outcome.is_steady and not outcome.lacked_memory and self._pick_file:
            # PyTorch was not timed, so the line claims no gain over it.
            times_us = (outcome.time_us, outcome.baseline_us, 0.0)
            pick = SavedPick(plan.candidate, *times_us, plan.workspace_bytes, plan.compiled)
            try:
                self._pick_file.add(key, pick)
            except (SeerError, OSError) as error:
                self._give_up_pick_file(error)
        return plan

    @functools.cached_property
    def _pick_file(self) -> PickFile | None:
        return PickFile(default_path())

    def _saved_engines(self, key: PickKey) -> list[str]:
        """Return the engines that have won a problem here, or else in `seer.torch`."""
        try:
            file = self._pick_file
            saved = [file.get(key), file.get(replace(key, baseline=PYTORCH))] if file else []
        except InputError as error:
            self._give_up_pick_file(error)
            return []
        return [pick.candidate for pick in saved if pick and pick.candidate != PYTORCH]

    def _give_up_pick_file(self, error: Exception) -> None:
        self._pick_file = None
        warnings.warn(f"going on without reading or saving picks: {error}", stacklevel=5)
