import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

import fvbench
from fvbench import FunctionVector, FvbenchError
from fvbench.lmeval.model import SteeredLM
from tests import tiny

FV = FunctionVector(3 * tiny.noise(tiny.HIDDEN).numpy(), tiny.LAYERS, {"task": "noise"})
HF, TOKENIZER = tiny.model(), tiny.tokenizer()
PAIRS = [
    ("Q: hot\nA:", " cold"),
    ("Q: hot\nA:", " small"),  # shares its logits with the first
    ("Q: hot", "\nA: cold"),  # the same tokens as the first, cut elsewhere
    ("Give the opposite of the word.\nQ: big\nA:", " small\n\nQ:"),
    ("Q: hot\nA:<s><s>", " cold"),  # ends in id 0, which lm-eval pads with
    ("", "Q: hot"),
]
UNTIL = [(text, {"until": ["</s>"], "max_gen_toks": 5}) for text in ("x", PAIRS[3][0])]


def steered(vector=FV, **options):
    return SteeredLM(HF, vector, tokenizer=TOKENIZER, **options)


def ask(lm, kind, arguments):
    return getattr(lm, kind)([Instance(kind, {}, each, 0) for each in arguments])


def everything(lm):
    rolling = ask(lm, "loglikelihood_rolling", [("Q: hot\nA: cold",)])
    return ask(lm, "loglikelihood", PAIRS), ask(lm, "generate_until", UNTIL), rolling


@torch.no_grad()
def expected(context, continuation, limit=tiny.CONTEXT, layer=1, scale=1):
    """One unpadded sequence, and a hook that counts from its end."""

    def add(_block, _args, hidden):
        hidden[:, -len(continuation) :] += scale * torch.tensor(FV.values)

    with HF.model.layers[layer].register_forward_hook(add):
        logits = HF(torch.tensor([(context + continuation)[:-1][-limit:]])).logits[0]
    scored = logits[-len(continuation) :].log_softmax(-1)
    return scored[range(len(continuation)), continuation].sum().item()


def tokens(context, continuation):
    before, whole = TOKENIZER.encode(context), TOKENIZER.encode(context + continuation)
    return before, whole[len(before) :]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 8, "logits_cache": False},
        {"batch_size": 8, "max_length": 6},
        {"batch_size": "auto", "max_batch_size": 4},
        {"batch_size": 3, "layer": 0, "scale": -0.5},
    ],
    ids=str,
)
def test_loglikelihood_is_steered_from_the_last_context_token(options):
    found = [score for score, _ in ask(steered(**options), "loglikelihood", PAIRS)]
    place = options.get("max_length", 99), options.get("layer", 1), options.get("scale", 1)
    assert found == pytest.approx([expected(*tokens(*pair), *place) for pair in PAIRS], abs=1e-4)


def test_steering_can_stop_after_the_context():
    lm, (context, continuation) = steered(every_token=False), tokens(*PAIRS[3])
    ((score, _),) = ask(lm, "loglikelihood", PAIRS[3:4])
    model = fvbench.load(HF, TOKENIZER)
    with torch.no_grad(), model.engine.steering(model.edit(FV), [len(context) - 1]):
        going_on = HF(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]

    def add(_block, _args, hidden):
        hidden[:, len(context) - 1] += torch.tensor(FV.values)

    with torch.no_grad(), HF.model.layers[1].register_forward_hook(add):
        stopped = HF(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
    scores = [
        -torch.nn.functional.cross_entropy(logits, torch.tensor(continuation), reduction="sum")
        for logits in (stopped, going_on)
    ]
    assert score == pytest.approx(float(scores[0]), abs=1e-4) != float(scores[1])
    written = ask(lm, "generate_until", UNTIL[1:])
    assert written == model.generate([UNTIL[1][0]], FV, every_token=False, max_new_tokens=5)


def test_rolling_is_steered_at_each_scored_position_of_each_window():
    text = "Q: hot\nA: cold\n\nQ: big"
    ids = [0, *TOKENIZER.encode(text)]  # lm-eval puts its prefix token first
    assert (len(ids) - 1) % 5  # so the last window has context that is not scored
    windows = [expected(ids[:at], ids[at : at + 5], limit=5) for at in range(1, len(ids), 5)]
    (found,) = ask(steered(max_length=5, batch_size=2), "loglikelihood_rolling", [(text,)])
    assert found == pytest.approx(sum(windows), abs=1e-4)


@pytest.mark.parametrize("size", [1, "auto"])
def test_generate_until_equals_the_api(size):
    model, prompts = fvbench.load(HF, TOKENIZER), [text for text, _ in UNTIL]
    found = ask(steered(batch_size=size, max_batch_size=2), "generate_until", UNTIL)
    assert found == model.generate(prompts, FV, max_new_tokens=5)
    assert found != model.generate(prompts, max_new_tokens=5)


def test_without_a_vector_it_is_the_stock_model_also_after_steering():
    stock = everything(HFLM(HF, tokenizer=TOKENIZER))
    assert all(own != plain for own, plain in zip(everything(steered()), stock, strict=True))
    assert everything(steered(None)) == stock


def test_one_cache_file_keeps_edits_apart_and_still_serves_them(tmp_path):
    def cached(lm):
        caching = CachingLM(lm, str(tmp_path / "cache.db"))
        with caching.dbdict:
            return everything(caching)

    models = [steered(None), steered(), steered(layer=0), steered(scale=2)]
    answers = [everything(lm) for lm in models]
    assert [cached(lm) for lm in models] == answers
    with HF.register_forward_pre_hook(lambda *_: pytest.fail("not served from the cache")):
        assert [cached(lm) for lm in models] == answers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vector": None, "layer": 1}, "need a vector"),
        ({"vector": None, "scale": 2}, "need a vector"),
        ({"vector": "missing.safetensors"}, "cannot read"),
        ({"vector": FunctionVector(FV.values, 7, {})}, "does not fit"),
        ({"layer": 3}, "no layer 3"),
        ({"layer": "third"}, "whole number"),
        ({"scale": "double"}, "a number"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(FvbenchError, match=message):
        steered(**options)


def test_generation_of_several_tokens_a_step_is_refused():
    options = UNTIL[0][1] | {"prompt_lookup_num_tokens": 3}
    with pytest.raises(FvbenchError, match="prompt_lookup_num_tokens"):
        ask(steered(), "generate_until", [("x", options)])
