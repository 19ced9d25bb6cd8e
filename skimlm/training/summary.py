"""What a run says when it opens and when it ends."""

import skimlm
from skimlm.model.decoder import Decoder
from skimlm.model.flops import parameter_count, work_against_dense
from skimlm.model.generation import Sampling, generate
from skimlm.model.ops.backend import describe_backend
from skimlm.runs.tracking import Tracker
from skimlm.settings import differences
from skimlm.system.hardware import device_name
from skimlm.system.terminal import command_line, printable, table
from skimlm.training.config import RunConfig
from skimlm.training.placement import Placement
from skimlm.training.plan import Plan
from skimlm.training.state import RunState

PROMPT_TOKENS = 48
SAMPLE_TOKENS = 160


def setup(config: RunConfig, model: Decoder, placement: Placement) -> list[tuple[str, str]]:
    settings = (
        " ".join(f"{key}={value}" for key, value in config.attention.items() if key not in ("_target_", "pattern"))
        .replace("'", "")
        .replace(", ", ",")
    )
    ratio = work_against_dense(model, config.data.seq_len)
    hint = "; it saves work only on longer inputs" if ratio > 1 else ""
    passes = f", in {placement.accumulation} passes" if placement.accumulation > 1 else ""
    devices = f"{placement.devices} × " if placement.devices > 1 else ""
    return [
        ("model", f"{parameter_count(model):,} parameters, {config.model.layers} layers of width {config.model.dim}"),
        ("attention", f"{config.attention_name} {settings}"),
        *(("note", note) for note in dict.fromkeys(x.note for x in model.attentions() if x.note)),
        ("work", f"{ratio:.2f} of dense attention's query-key pairs at {config.data.seq_len:,} tokens{hint}"),
        ("back end", describe_backend(config.backend, placement.device) + (", compiled" if placement.compile else "")),
        ("device", f"{devices}{device_name(placement.device)}, {str(placement.dtype).removeprefix('torch.')}"),
        (
            "tokens",
            f"{config.run_tokens:,}: {config.trainer.max_steps:,} steps "
            f"of {config.data.batch_size} × {config.data.seq_len:,}{passes}",
        ),
    ]


def opening(run: RunState, plan: Plan) -> str:
    config = run.config
    rows = [("run", str(run.folder.path)), *setup(config, run.learner.model, run.learner.placement)]
    rows += [("data", line) for line in run.mixture.describe(config.run_tokens)]
    if plan.checkpoint:
        changed = differences(RunConfig.parse(plan.checkpoint.config).plain(), config.plain())
        changes = "".join(f"; {key} {old} -> {new}" for key, (old, new) in changed.items())
        rows.append(("resuming", f"from step {plan.first_step:,}{changes}"))
    return table(rows, text_columns=2)


def next_command(script: str, trust_code: bool, **settings: object) -> str:
    return command_line(script, **settings) + " trust_code=true" * trust_code


def closing(run: RunState, tracker: Tracker, trust_code: bool) -> str:
    folder = run.folder
    prompt, sample = _sample(run, trust_code)
    folder.plot_loss(run.config.attention_name)
    tracker.log_table("samples", [{"prompt": prompt, "sample": sample}], run.step)
    commands = [
        next_command("generate", trust_code, checkpoint=folder.path, prompt="The "),
        next_command("needle", trust_code, checkpoint=folder.path),
        next_command(
            "train",
            trust_code or run.config.trainer.runs_code,
            resume=folder.path,
            **{"trainer.max_steps": 2 * run.step},
        ),
    ]
    return "\n".join([
        f"\nA sample, continuing {prompt!r}:\n",
        *(f"  | {line}" for line in printable(sample).split("\n")),
        f"\nThe loss is plotted in {folder.loss_picture}. Next, try:",
        *(f"  {command}" for command in commands),
    ])  # fmt: skip


def _sample(run: RunState, trust_code: bool) -> tuple[str, str]:
    """From the checkpoint, because the model that trained may be sharded or compiled."""
    config = run.config
    placement = run.learner.placement
    model, tokenizer = skimlm.load(
        run.folder.path,
        device=placement.device,
        dtype=placement.dtype,
        backend=config.backend,
        trust_code=trust_code,
    )
    prompt = run.mixture.validation[: min(PROMPT_TOKENS, max(config.data.seq_len // 2, 1))].tolist()
    sampling = Sampling(temperature=0.8, top_k=40, seed=config.seed)
    (new,) = generate(model, [prompt], min(SAMPLE_TOKENS, config.data.seq_len - len(prompt) + 1), sampling)
    text = tokenizer.decode(prompt)
    return text, tokenizer.decode(prompt + new)[len(text) :]
