"""Turns the user's options into jobs, and checks everything before any work starts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product

from msgspec.structs import replace as amended

from robust_det.attacks.ap_descent import APDescent
from robust_det.attacks.base import Attack
from robust_det.attacks.black_box.sources import source_names
from robust_det.attacks.corruption import Corruption
from robust_det.attacks.resolve import resolve_attack
from robust_det.core import defaults
from robust_det.core.corruptions import corruption_attacks
from robust_det.core.fingerprint import are_alike
from robust_det.core.options import flag_of, warn_ignored
from robust_det.core.registry import ATTACKS
from robust_det.core.settings import EvaluateOptions
from robust_det.core.shapes import SHAPE_NAMES
from robust_det.core.specs import Spec, format_eps, parse_number
from robust_det.detectors.detector import Detector
from robust_det.evaluation.access import (
    Task,
    check_access,
    check_job_kind,
    check_resized_threat,
    default_attack,
    lacks_gradients,
    runs_on_scored_model,
)
from robust_det.evaluation.provenance import deployment
from robust_det.objectives.standard import as_targeted
from robust_det.runs.schema import IDLE_DEFAULTS, Adaptation, Job, Target

_ART_INTERNAL_ATTRIBUTES = ("estimator", "_estimator", "_summary_writer", "_summary_writer_arg")


@dataclass(frozen=True)
class Plan:
    """The jobs of an evaluation: each attack at each budget, with its controls."""

    detector: Detector
    source: Detector | None
    options: EvaluateOptions

    @cached_property
    def attacks(self) -> list[object]:
        """The attacks and the corruptions, as the user gave them."""
        corruptions = list(chain.from_iterable(map(corruption_attacks, self.options.corruptions)))
        attacks = self.options.attacks
        if attacks is None:
            attacks = [] if corruptions else [self._default_attack]
        return [given for given in (*attacks, *corruptions) if given != "none"]

    @cached_property
    def _default_attack(self) -> str:
        return default_attack(
            self.detector, self.source, self.options.objective, self.options.queries_only
        )

    @property
    def attacked(self) -> Detector:
        """The model that attacks are crafted on."""
        return self.source or self.detector

    def runs_on(self, job: Job) -> Detector:
        return self.detector if job.on_scored_model else self.attacked

    @cached_property
    def tasks(self) -> list[Task]:
        tasks: list[Task] = []
        patches: Sequence[str | None] = self.options.patch or [None]
        for given in self.attacks:
            for eps, patch in product(self.options.budgets, patches):
                tasks += self._new_tasks(given, eps, patch, tasks)
        return tasks

    def check(self) -> None:
        """Refuse what cannot work, and warn of what has no effect."""
        options = self.options
        if options.objective is not None:
            self.attacked.with_objective(options.objective)
        if options.save_images and any(len(image) > 4 for image in self.detector.setup.examples):
            raise ValueError("a PNG holds four channels at most; drop --save-images")
        if options.threat == "resized":
            check_resized_threat(options, self.detector, self.source)
        for job, attack in self.tasks:
            check_job_kind(job, self.options, self.detector, self.source)
            self._check_task(job, attack)
        if self.options.patch and not any(attack.uses("file") for _, attack in self.tasks):
            raise ValueError("--patch needs --attack patch")
        for option in self._of_no_effect():
            warn_ignored(flag_of(option), "no attack of this run uses it")

    def _new_tasks(
        self, given: object, eps: float, patch: str | None, known: list[Task]
    ) -> list[Task]:
        """Return an attack's tasks that are not yet known. An object whose name is taken is numbered."""
        spec, attack = self._resolve(given, eps, patch)
        name, colon, options = spec.partition(":")
        numbers = () if isinstance(given, str) else range(2, len(known) + 2)
        for candidate in (spec, *(f"{name}-{number}{colon}{options}" for number in numbers)):
            new_tasks = []
            for task in self._tasks_of(candidate, attack):
                namesake = next((old for old in known if old.job.work == task.job.work), None)
                if namesake is None:
                    new_tasks.append(task)
                elif _differ(task.attack, namesake.attack):
                    break
            else:
                return new_tasks
        raise ValueError(f"two different attacks are both called {spec}; rename one")

    def _tasks_of(self, spec: str, attack: Attack) -> Iterator[Task]:
        """Yield the tasks of one attack: a suite's members, the attack itself, and its controls."""
        members = attack.members(attack.estimator)
        if len(dict(members)) < len(members):
            raise ValueError(f"two members of {spec} have one name; give each its own")
        task = self._task(spec, attack, suite=bool(members))
        in_suite = {"member": True, "parent": spec, "digest": task.job.digest, "eps": task.job.eps}
        in_suite |= {"source": task.job.source, "on_scored_model": task.job.on_scored_model}
        for name, member in members:
            yield from self._runnable(name, member, **in_suite)
        if members:
            yield task
        else:
            yield from self._runnable(spec, attack)
            if self._is_blocked(attack) and attack.ball:
                yield from self._tasks_of(*self._resolve("square", attack.ball.eps))
        for name in attack.controls:
            yield self._control(name, task)
        main_spec, main = members[0] if members else (spec, attack)
        is_adaptive = main.traits.gradients and attack.traits.kind == "attack"
        if is_adaptive and not self._is_blocked(main) and self._is_defended:
            yield self._task(main_spec, main, unaware=True)

    def _control(self, name: str, task: Task) -> Task:
        """Return the attack `name` with those options of a task that it takes, as its control."""
        kind = ATTACKS[name]
        taken = set(kind.attack_params) - {"random"}
        options = {key: value for key, value in _options(task.attack).items() if key in taken}
        typed = {key: value for key, value in task.job.options.items() if key in taken}
        as_typed = name + task.job.spec.removeprefix(task.job.name)
        spec = as_typed if typed == task.job.options else str(Spec(name, typed))
        return self._task(spec, kind(task.attack.estimator, **options))

    def _runnable(self, spec: str, attack: Attack, **fields: object) -> Iterator[Task]:
        """Yield the attack's task, as a transfer from the undefended model if its gradient is blocked."""
        if not self._is_blocked(attack):
            yield self._task(spec, attack, unaware=attack.is_unaware_of(self.detector), **fields)
        elif attack.traits.kind == "min-eps":
            raise ValueError(
                f"no gradient reaches the image through {self.attacked.name}; use {spec}:attack=square"
            )
        elif self._has_inner_gradient:
            yield self._task(spec, attack, unaware=True, **fields)

    def _is_blocked(self, attack: Attack) -> bool:
        if not attack.traits.gradients or runs_on_scored_model(attack, self.detector):
            return False
        if "candidates" in self.attacked.capabilities:
            # This refuses code that copies its results off the graph, and names the line.
            self.attacked.require("candidates", "an attack")
        return self.attacked.gradient_path().is_blocked

    @cached_property
    def _has_inner_gradient(self) -> bool:
        return not self.attacked.undefended().gradient_path().is_blocked

    @cached_property
    def _is_defended(self) -> bool:
        """Whether an attack may do better by ignoring a defense, which may be in the model's code."""
        attacked = self.attacked
        if attacked.setup.defenses or not (attacked.is_random or self._approximated):
            return bool(attacked.setup.defenses)
        bare = attacked.undefended()
        return (
            bare.adapter is not attacked.adapter
            or bare.setup.overrides is not attacked.setup.overrides
        )

    @cached_property
    def _approximated(self) -> list[str]:
        return self.attacked.approximated_steps()

    def adaptation(self) -> Adaptation:
        """Describe what the attacks do about the model's own code and its defenses."""
        scale = 1.0
        for image in self.detector.setup.examples[:1]:
            scale = (self.detector.adapter.resize(image).numel() / image.numel()) ** 0.5
        draws = defaults.SCORED_DRAWS if self.detector.is_random else 1
        if not (self.takes_gradients or self._fell_back):
            return Adaptation(scored_draws=draws, scale=scale)
        path = self.attacked.gradient_path()
        is_sampled = self.attacked.is_random and not path.is_blocked
        return Adaptation(
            approximated=self._approximated,
            gradient_draws=self.attacked.setup.draws if is_sampled else 1,
            scored_draws=draws,
            blocked=path.is_blocked,
            faithful=None if path.is_blocked else path.is_faithful,
            fast_layers_fault=path.fast_layers_fault,
            scale=scale,
        )

    @property
    def takes_gradients(self) -> bool:
        """Whether any job differentiates the model that attacks are crafted on."""
        return any(job.traits.gradients and not job.suite for job, _ in self.tasks)

    @property
    def _fell_back(self) -> bool:
        """Whether an attack that was asked for could not run, since its gradient is blocked."""
        patch = next(iter(self.options.patch), None)
        asked = (self._resolve(given, self.options.budgets[0], patch)[1] for given in self.attacks)
        return any(map(self._is_blocked, asked))

    def _resolve(self, given: object, eps: float, patch: str | None = None) -> tuple[str, Attack]:
        run = {
            **vars(self.options),
            "eps": eps,
            "quantize": self.options.threat == "stored",
            "file": patch,
        }
        if not (self.source or self.options.transfer_matrix):
            run["source"] = defaults.NO_SOURCE if self.options.queries_only else defaults.SOURCE
        spec, attack = resolve_attack(given, self.attacked, run)
        if self.source and runs_on_scored_model(attack, self.detector):
            spec, attack = resolve_attack(given, self.detector, run | {"source": self.source})
        if type(attack) is Corruption:  # one name, however it was asked for
            return attack.spec, attack
        if self.options.patch[1:] and attack.uses("file") and vars(attack)["file"] == patch:
            name, options = Spec.parse(spec, ATTACKS)
            return str(Spec(name, {**options, "file": patch})), attack
        return spec, attack

    def _task(self, spec: str, attack: Attack, **fields: object) -> Task:
        eps = attack.ball.eps if attack.ball and attack.traits.kind == "attack" else None
        job = Job(
            spec,
            eps,
            digest=attack.digest,
            traits=attack.traits,
            source=source_names(attack.used_source),
            on_scored_model=bool(self.source) and runs_on_scored_model(attack, self.detector),
        )
        job = amended(job, **fields)
        if isinstance(attack, APDescent):
            is_ours = type(attack) is APDescent  # a subclass may do anything
            job = amended(job, descends_ap=is_ours, steps=attack.steps, converges=attack.converges)
            job = amended(job, iou_type=attack.attacked_iou_type)
        job = amended(
            job,
            uses=self._options_used(job, attack),
            target=self._target(job, attack),
            fallback=self._is_fallback(job),
        )
        return Task(job, attack)

    def _is_fallback(self, job: Job) -> bool:
        """Check whether a job is weaker than what the user asked for, by the model's doing."""
        is_default = self.options.attacks is None and job.spec == self._default_attack
        if self.runs_on(job).is_black_box:
            return lacks_gradients(self.runs_on(job)) and (is_default or job.suite)
        return is_default and job.name == "pgd"  # the model gives only its training loss

    def _target(self, job: Job, attack: Attack) -> Target | None:
        """Return a targeted attack's classes, under the labels of the model that is scored."""
        has_objective = job.traits.gradients and not (job.suite or job.traits.features)
        targeted = (
            as_targeted(attack.with_objective(self.attacked).objective) if has_objective else None
        )
        if targeted is None:
            return None
        source = None if targeted.source is None else self._scored_label(targeted.source)
        assert targeted.label is not None
        return Target(self._scored_label(targeted.label), source)

    def _scored_label(self, label: int) -> int:
        """Translate a label of the model that attacks are crafted on."""
        scored_classes = self.detector.classes
        if not (self.source and self.source.classes and scored_classes):
            return label
        name = self.source.classes[label]
        if name not in scored_classes:
            raise ValueError(f"the scored model has no class {name!r}; target one of its own")
        return scored_classes.index(name)

    def _options_used(self, job: Job, attack: Attack) -> tuple[str, ...]:
        """Return the run's options that have an effect on this job."""
        inherited = () if job.member else ("steps", "objective", "every_step")
        used = [name for name in inherited if attack.uses(name) and name not in job.options]
        if attack.ball:
            used += ["mask", "norm"]
        if job.traits.gradients and not job.suite:
            used.append("precision")
            if self.attacked.is_random:
                used.append("draws")
            configured = attack.with_objective(self.attacked)
            keeps_objective_of_detector = configured is self.attacked
            if configured.objective == "training":
                used.append("attack_losses")
            elif keeps_objective_of_detector and self.options.objective is None:
                used.append("objective")
        return tuple(used)

    def _check_task(self, job: Job, attack: Attack) -> None:
        # In a transfer matrix, each model is the source for the others.
        source = (
            self.attacked if self.options.transfer_matrix and job.traits.features else self.source
        )
        check_access(job, attack, source, self.runs_on(job))
        attack.check_channels(self.detector.setup.examples)
        if job.traits.moves_boxes and self.detector.setup.iou_types:
            raise ValueError(
                f"{job.name} moves the boxes, but not the masks or keypoints; give --boxes-only"
            )
        if job.iou_type != "bbox" and job.iou_type not in self.attacked.attackable_iou_types():
            raise ValueError(
                f"{job.spec} needs labels with {SHAPE_NAMES[job.iou_type]}s, and the scored model's "
                "own gradient of them; drop iou_type, or see docs/masks.md"
            )
        if (self.source or self.options.transfer_matrix) and job.traits.moves_boxes:
            raise ValueError(
                f"{job.name} moves the source model's boxes, so it cannot be transferred; "
                f"drop it, or {'--source-model' if self.source else 'transfer_matrix'}"
            )
        if not _alike(attack.estimator.detector, self.runs_on(job)):
            raise ValueError(
                f"{job.spec} is built on another estimator, whose weights, defenses or settings "
                "differ from this run's. Build it on this run's; for transfer, pass source=."
            )
        if (ball := attack.ball) is None:
            return
        if ball.norm != self.options.norm:
            raise ValueError(
                f"{job.spec} has the norm {ball.norm}, and the run {self.options.norm}; "
                f"pass norm={ball.norm!r} to evaluate"
            )
        if ball.quantize != (self.options.threat == "stored"):
            raise ValueError(
                f"{job.spec} has quantize={ball.quantize}, which is at odds with the threat model "
                f"{self.options.threat!r}; stored images are on the 8-bit grid, resized ones are not"
            )
        if ball.norm == "2" and abs(ball.eps - parse_number(defaults.EPS)) < 1e-9:
            raise ValueError(
                f"in the L2 norm, eps {format_eps(ball.eps)} moves four values of an image by one "
                "level, which tests nothing. Give an --eps for the whole image's change, such as 1."
            )

    def _of_no_effect(self) -> list[str]:
        """Return the options that the user gave, and that no job uses."""
        jobs = [job for job, _ in self.tasks]
        used = {name for job in jobs for name in job.uses}
        values = vars(self.attacked.setup) | vars(self.attacked) | vars(self.options)
        idle = [name for name, usual in IDLE_DEFAULTS.items() if values[name] != usual]
        # A stored run's steps are taken over without being given.
        idle = [name for name in idle if name != "steps" or self.options.is_given(name)]
        if self.options.is_given("eps") and not any(
            job.eps in self.options.budgets for job in jobs
        ):
            idle.append("eps")
        has_use_for_source = any(job.source or not job.on_scored_model for job in jobs)
        if self.source and not has_use_for_source:
            idle.append("source_model")
        return [name for name in idle if name not in used]

    def tasks_in(self, jobs: Sequence[Job]) -> list[Task]:
        """Return the run folder's jobs that this plan asks for, each with its attack."""
        return [
            Task(job, task.attack)
            for job in jobs
            for task in self.tasks
            if job.work == task.job.work
        ]


def attack_identity(attack: Attack) -> dict[str, object]:
    """Return the class and the options that identify an attack.

    The objective is compared separately, and the job holds the budget and the file's digest.
    """
    is_built_in = type(attack).__module__.startswith("robust_det.")
    values = _options(attack) if is_built_in else vars(attack)
    excluded = {*_ART_INTERNAL_ATTRIBUTES, "objective"}
    if attack.ball:
        excluded |= {"eps", "norm", "budget"}
    if is_built_in:
        excluded.add("source")
    if attack.digest and is_built_in:
        excluded.add("file")
    options = {name: value for name, value in values.items() if name not in excluded}
    return {"class": type(attack)} | options


def _options(attack: Attack) -> dict[str, object]:
    return {name: getattr(attack, name) for name in attack.attack_params}


def _differ(one: Attack, other: Attack) -> bool:
    def contents(attack: Attack) -> object:
        return attack_identity(attack), getattr(attack, "objective", None)

    return not are_alike(contents(one), contents(other))


def _alike(one: Detector, other: Detector) -> bool:
    def contents(detector: Detector) -> object:
        return deployment(detector), detector.objective, detector.attack_losses, detector.seed

    return one.setup.copies is other.setup.copies or are_alike(contents(one), contents(other))
