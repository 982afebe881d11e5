import asyncio
import json
import math
from collections import Counter

import jsonschema_rs
import pytest
import torch

from engines import CHAT, engine, generate, ids_of, prompt, random_model, sampling, together
from tunery_runtime.engine.builtin.sampling import Sampler
from tunery_runtime.engine.errors import ApiError

CHANCES = torch.tensor([0.1, 0.4, 0.2, 0.3])


@pytest.fixture(scope="module")
def backend():
    return engine(random_model())


def draws(logits, count, vocabulary=None, **settings):
    sampler = Sampler(
        sampling(count, **{"seed": 1, "temperature": 1} | settings), vocabulary or len(logits), None
    )
    return [sampler.choose(logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
        ({"logit_bias": {0: math.log(5), 1: -100}}, [5, 0, 2, 3]),
        ({"vocabulary": 3}, [1, 4, 2, 0]),
    ],
)
def test_tokens_are_drawn_as_the_settings_say(settings, weights):
    counts = Counter(ids_of(draws(CHANCES.log(), 2000, **settings)))
    assert set(counts) == {id for id, weight in enumerate(weights) if weight}
    assert [counts[id] / 2000 for id in range(4)] == pytest.approx(
        [w / sum(weights) for w in weights], abs=0.035
    )


def test_a_wide_nucleus_is_kept_whole():
    assert 480 < max(ids_of(draws(-1e-6 * torch.arange(1000), 500, top_p=0.5))) <= 500


def test_penalties_count_the_answers_own_tokens():
    logits = torch.tensor([2.5, 1.0, 0.0])
    assert ids_of(draws(logits, 5, temperature=0, presence_penalty=2)) == [0, 1, 0, 0, 0]
    assert ids_of(draws(logits, 5, temperature=0, frequency_penalty=0.9)) == [0, 0, 1, 0, 1]


def test_log_probabilities_are_the_models_own():
    (token,) = draws(CHANCES.log(), 1, temperature=0.1, logit_bias={0: 100}, top_logprobs=2)
    assert (token.id, token.logprob) == (0, pytest.approx(math.log(0.1)))
    assert token.top == ((1, pytest.approx(math.log(0.4))), (3, pytest.approx(math.log(0.3))))


def test_a_seed_gives_one_answer_whatever_shares_the_batch(backend):
    def ask(seed, length=5):
        return generate(backend, None, prompt(length), 40, temperature=1.5, top_p=0.95, seed=seed)

    alone = asyncio.run(ask(7))
    _, shared, negative, unseeded, again = together(ask(7, 30), ask(7), ask(-7), ask(None), ask(None))

    assert shared == alone
    assert len({tuple(tokens) for tokens in (alone, negative, unseeded, again)}) == 4
    assert max(ids_of(alone + negative + unseeded + again)) < CHAT.vocabulary_size


def test_even_a_random_model_follows_a_schema(backend):
    properties = {
        "name": {"type": "string", "maxLength": 5},
        "size": {"enum": ["small", "größer"]},
        "counts": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }
    settings = {"temperature": 1, "json_schema": schema, "stop_ids": CHAT.stop_ids}
    blanks = dict.fromkeys(CHAT.tokenizer.encode(" \n", add_special_tokens=False), 100)

    answers = together(
        *(generate(backend, None, prompt(4), 900, seed=seed, **settings) for seed in range(4)),
        generate(backend, None, prompt(4), 900, seed=0, logit_bias=blanks, **settings),
    )

    for tokens in answers:
        assert tokens[-1].id in CHAT.stop_ids
        jsonschema_rs.validate(schema, json.loads(CHAT.decode(ids_of(tokens))))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        (
            {"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}},
            "uniqueItems",
        ),
        ({"json_schema": {"type": "text"}}, "text"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"logit_bias": {CHAT.vocabulary_size: 1}}, "logit_bias"),
    ],
)
def test_what_cannot_be_honoured_is_refused_beforehand(backend, settings, reason):
    with pytest.raises(ApiError, match=reason) as refusal:
        asyncio.run(backend.check(CHAT, sampling(5, **settings)))
    assert refusal.value.status == 400
