"""What eviction should compute, from the documentation alone: transformers with keys masked.

It shares no code with the product. It keeps every key, and walks through the tokens one at a time.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import torch
import transformers

from tests.support import reference_policies as methods

PROBE = 32
TOLERANCE = 2e-4


@dataclass
class Rules:
    """A request's fields with their documented defaults."""

    fields: dict
    prompt: int
    seed: int = 0
    can_probe: bool = True
    ranks: tuple = (1, 1)
    """Pipeline stages, and tensor-parallel ranks."""

    def __post_init__(self):
        get = self.fields.get
        self.policy, self.capacity = get("kv_policy", "snapkv"), get("kv_capacity", 10**9)
        share = get("kv_protect", 0.1)
        ends = max(4, int(share * self.capacity + 1e-9)) if share and self.fields else 0
        spans = get("kv_protect_spans", [])
        self.fixed = set(range(get("kv_protect_prefix", ends)))
        self.fixed |= set(range(self.prompt - get("kv_protect_tail", 0), self.prompt))
        self.fixed |= {p for a, b in zip(spans[::2], spans[1::2], strict=True) for p in range(a, b)}
        self.prefix = next(p for p in itertools.count() if p not in self.fixed)
        window = methods.WINDOWS.get(self.policy, 0)
        window = get("kv_window", self.capacity // 2 if self.policy == "h2o" else window)
        self.window = min(window, self.capacity - len(self.fixed))
        self.pool = get("kv_pool", methods.POOLS.get(self.policy, 1))
        self.interval = get("kv_interval", max(16, self.capacity // 8))
        self.asks = self.policy in methods.WINDOWS
        self.probe = PROBE if self.asks and self.can_probe else 0
        self.early = []
        if get("kv_prefill") == "chunked":
            chunk = get("kv_chunk", max(256, self.capacity))
            self.early = list(range(self.capacity + chunk, self.prompt - self.probe, chunk // 2))
            self.carried = self.capacity + chunk - chunk // 2
        reads_ahead = self.policy.startswith("readahead")
        if self.early and self.probe and "kv_window" not in self.fields and not reads_ahead:
            self.window = min(self.window, 16)
        undelayed = self.prompt if self.prompt > self.capacity else self.capacity + self.interval
        self.first_late = max(undelayed, self.prompt + get("kv_delay", 16 * reads_ahead))
        kept = math.ceil(self.window / 2) if reads_ahead else self.window
        self.recent = max(kept, get("kv_protect_suffix", ends))
        look = max(self.prompt + max(kept, 1), self.window)
        self.look = (
            look if reads_ahead and get("kv_look", True) and look < self.first_late else None
        )

    def is_cut(self, count):
        if count < self.prompt:
            return count in self.early
        return count >= self.first_late and (count - self.first_late) % self.interval == 0


def _attention(module, query, key, value, attention_mask, scaling, rules, order, layers, **kwargs):
    """For the tokens since the last cut. `order` lists (position, is_probe) for all so far."""
    q, k, v = query[0].double(), key[0].double(), value[0].double()
    q = (q * scaling).unflatten(0, (len(k), -1))
    window = kwargs.get("sliding_window")
    positions = [position for position, _ in order]
    projection = module.o_proj.weight.double().unflatten(1, (len(k), q.shape[1], -1))
    heads = layers.setdefault(module.layer_idx, list(map(methods.Head, projection.unbind(1))))
    out, first = torch.zeros_like(q), len(order) - k.shape[1]
    for h, head in enumerate(heads):
        head.extend(q[h], k[h], v[h], positions)
        for t, (position, _) in enumerate(order[first:]):
            head.held.append(first + t)
            seen = [i for i in head.held if not window or positions[i] > position - window]
            weights = (q[h, :, t] @ head.k[seen].T).softmax(-1)
            out[h, :, t] = weights @ head.v[seen]
            head.observe(seen, weights.mean(0), position, position >= rules.prompt)
    return out.flatten(0, 1).transpose(0, 1)[None].to(query.dtype), None


transformers.AttentionInterface.register("masked_reference", _attention)


@functools.cache
def load(path, attention="masked_reference"):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation=attention
    )


@torch.no_grad()
def logprobs(path, prompt, output, rules):
    """`[len(output), vocabulary]`: the distribution from which each output token is drawn."""
    ids = [*prompt, *output[:-1]]
    if not rules.fields or rules.policy == "none":
        return load(path, "eager")(torch.tensor([ids])).logits[0, -len(output) :].log_softmax(-1)
    model, order, layers, logits = load(path), [], {}, []
    kinds = getattr(model.config, "layer_types", None) or [""] * model.config.num_hidden_layers
    stops = [n for n in range(1, len(ids)) if rules.is_cut(n) or n == rules.look]
    for start, count in itertools.pairwise([0, *stops, len(ids)]):
        probe = prompt[-PROBE:] if count in rules.early and rules.probe else []
        positions = range(start, count + len(probe))
        order += [(position, position >= count) for position in positions]
        found = model(
            torch.tensor([ids[start:count] + probe]),
            position_ids=torch.tensor([positions]),
            use_cache=False,
            rules=rules,
            order=order,
            layers=layers,
        )
        logits.append(found.logits[0, : count - start])
        evicting = [layers[i] for i, kind in enumerate(kinds) if kind != "sliding_attention"]
        if count in stops:
            methods.cut(rules, evicting, count)
        for head in itertools.chain(*layers.values()):
            head.held = [i for i in head.held if not order[i][1]]
    return torch.cat(logits)[-len(output) :].log_softmax(-1)


def error(path, result, fields, **options):
    """The largest gap between a vLLM result's log-probabilities and the reference's."""
    prompt, output = list(result.prompt_token_ids), result.outputs[0]
    rules = Rules(fields or {}, len(prompt), **options)
    expected = logprobs(path, prompt, list(output.token_ids), rules)
    gaps = [
        abs(entry.logprob - float(expected[step, token]))
        for step, top in enumerate(output.logprobs)
        for token, entry in top.items()
    ]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def check(path, cases, results, **options):
    """Each result matches the reference and, if anything was evicted, the full cache does not."""
    for (_, fields), result in zip(cases, results, strict=True):
        label = (len(result.prompt_token_ids), fields)
        assert error(path, result, fields, **options) < TOLERANCE, label
        if (result.kv_eviction or {}).get("evicted_tokens", 0) > 16:
            assert error(path, result, None) > 50 * TOLERANCE, label
