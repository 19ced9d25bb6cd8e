"""Every command and Python example in the manual runs, shrunk, on local stand-ins for the files and hub names in it."""

import re
import shlex
import shutil

import pytest
import torch

import skimlm
from skimlm.model.ops import Blocks
from tests.families import CHAT
from tests.helpers import QUICK, ROOT, SMALL_SHAPE, prose, succeeds, train, write_corpus, write_tokenizer
from tests.test_chats import some_chats, write_chats
from tests.test_ops import nsa_inputs
from tests.test_own_attention import write_example
from tests.test_pretrained import needs_sparse_exports, save_theirs, write_harness_task

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
# torchrun and srun need several nodes, and tests/test_devices.py runs those forms.
COMMANDS = re.findall(r"(?<!srun --kill-on-bad-exit )python (?:scripts/)?(\w+)\.py([^`\n#]*)", MANUAL)
COMMANDS = list(dict.fromkeys((script, " ".join(arguments.split())) for script, arguments in COMMANDS))
DATA_SETS = {"HuggingFaceFW/fineweb-edu": "sample-10BT", "wikimedia/wikipedia": "20231101.en"}
SHORT = [x for x in QUICK if x not in SMALL_SHAPE] + ["trainer.max_steps=2", "data.batch_tokens=192"]
FEW_NEEDLES = ["lengths=[200]", "depths=[0.5]", "samples=1"]


def shrinking(script, arguments):
    """Of two values for one key, Hydra takes the later."""
    if "resume=" in arguments:
        return ["trainer.max_steps=7"]
    layers = max((pattern.count(",") + 1 for pattern in re.findall(r"pattern=\[(.*?)]", arguments)), default=1)
    shape = [*SMALL_SHAPE, f"model.layers={layers}"]
    shape += ["model.mlp_dim=256"] * ("experiment=study" in arguments)  # or SBLA's latents alone would outweigh it
    training = SHORT + ([] if "init_from=" in arguments else shape)
    grid = [f"needle.{x}" for x in FEW_NEEDLES]
    return {
        "train": training + ["data.seq_len=384"] * ("experiment=extend" in arguments),
        "prepare": training,
        "compare": grid if "runs=" in arguments else [*training, *grid, "seeds=[0]"],
        "needle": FEW_NEEDLES,
        "score": ["lengths=[64]", "max_chars=500"],
        "generate": ["max_new_tokens=3"],
        "benchmark": ["cases=[]", "lengths=[8]", "phases=[train]", "preset=tiny", "vocab_size=257", "seconds=1e-6"],
        "harness": ["tasks=[local]", "include_path=tasks"],
    }.get(script, [])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, texts = tmp_path_factory.mktemp("home"), [prose(200, i) for i in range(40)]
    for folder in ("corpus", "books", "tasks", *DATA_SETS):
        (home / folder).mkdir(parents=True)
        write_corpus(home / folder / "train.jsonl", texts)
    for name, config in DATA_SETS.items():
        card = f"---\nconfigs:\n- config_name: '{config}'\n  data_files: train.jsonl\n---\n"
        (home / name / "README.md").write_text(card)
    torch.manual_seed(0)
    for name in ("SmolLM2-135M", "SmolLM2-135M-Instruct"):
        save_theirs(home / "HuggingFaceTB" / name)
    write_tokenizer(home / "HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=CHAT)
    write_chats(home / "chats.jsonl", some_chats())
    shutil.copy(write_corpus(home / "austen.jsonl", texts), home / "austen.txt")
    write_harness_task(home / "tasks")
    write_example(home)
    train(home / "runs/mine")
    return home


@pytest.fixture
def at_home(home, tmp_path, monkeypatch, in_one_process):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    monkeypatch.syspath_prepend(tmp_path / "home")
    return tmp_path / "home"


@pytest.mark.slow
@pytest.mark.parametrize(("script", "arguments"), COMMANDS)
def test_a_command_runs(at_home, script, arguments):
    if script in ("export", "harness"):
        needs_sparse_exports()
    if script == "harness":
        pytest.importorskip("lm_eval")
    if "TensorBoard" in arguments:
        pytest.importorskip("tensorboard")
    if "run_dir=runs/mine" in arguments:
        shutil.rmtree("runs/mine")
    if "checkpoint=runs/quest" in arguments:
        train("runs/quest", "--config-dir=my_conf", "attention=quest", "trust_code=true", "trainer.max_steps=1")
    if "checkpoint=runs/mine-compared" in arguments:
        shutil.copytree("runs/mine", "runs/mine-compared/nsa-seed0")
    if "runs=runs/sweep" in arguments:
        shutil.copytree("runs/mine", "runs/sweep/0")
    assert succeeds(script, *shlex.split(arguments), *shrinking(script, arguments))


@pytest.mark.slow
def test_the_python_examples_run(at_home):
    needs_sparse_exports()
    succeeds("export", "checkpoint=runs/mine", "out=exported")
    names = ["q", "k_cmp", "v_cmp", "k_slc", "v_slc", "k_win", "v_win", "gates"]
    given = dict(zip(names, nsa_inputs(70, Blocks(32, 16, 64, 16)), strict=True))
    given |= {"skimlm": skimlm, "torch": torch, "ids": torch.arange(9)[None], "starts": torch.arange(9)[None] % 5 == 0}
    models = []
    for example in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(example, given)
        models.append(type(given.get("model")).__name__)
    assert given["logits"].shape == (1, 9, 257) and {"Decoder", "SkimlmForCausalLM"} <= set(models)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [title.lower().replace(" ", "-").replace(".", "") for title in titles], heading
