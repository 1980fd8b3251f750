"""Each policy once more, one head at a time, in the plainest terms."""

from collections import defaultdict

import torch

WINDOWS = {"snapkv": 32, "adakv": 32, "pyramidkv": 32, "restkv": 32, "tova": 1, "quest": 16}
POOLS = {"snapkv": 17, "adakv": 17, "pyramidkv": 17, "restkv": 17}


class Head:
    """One KV head. Entries are named by their index in the sequence."""

    def __init__(self, q, k, v, positions):
        self.q, self.k, self.v, self.positions = q, k, v, positions
        self.held = []
        self.total = torch.zeros(len(k), dtype=torch.float64)
        self.used = torch.tensor(positions)

    def observe(self, seen, weights, position, is_output):
        self.total[seen] += weights
        if is_output:
            self.used[torch.tensor(seen)[weights > 0.05 * weights.max()]] = position

    def attention(self, count):
        """`[group, count, held]` for the newest `count` queries."""
        held = torch.tensor(self.held)
        logits = self.q[:, held[-count:]] @ self.k[held].T
        return logits.masked_fill(held > held[-count:, None], -torch.inf).softmax(-1)


def _pooled(scores, count, width, combine):
    older = scores[:-count]
    around = [older[max(i - width // 2, 0) : i - width // 2 + width] for i in range(len(older))]
    return [*map(combine, around), *scores[-count:]]


def snapkv(rules, head, **_):
    count = max(rules.window, 1)
    return _pooled(head.attention(count).mean(0).sum(0).tolist(), count, rules.pool, max)


def restkv(rules, head, projection, **_):
    """Prompts here are too short for attention to drift, so the smoothing window stays put."""
    count, per_head = max(rules.window, 1), []
    for g, weights in enumerate(head.attention(count)):
        values, average = head.v[head.held] @ projection[:, g].T, None
        for row in weights:
            change = row / (1 - row).clamp(min=1e-6) * (row @ values - values).norm(dim=-1)
            average = change if average is None else 0.3 * change + 0.7 * average
        per_head.append(average)
    scores = torch.stack(per_head).mean(0).tolist()
    return _pooled(scores, count, rules.pool, lambda near: sum(near) / len(near))


def quest(head, **_):
    pages = defaultdict(list)
    for i in head.held:
        pages[head.positions[i] // 16].append(i)
    query = head.q[:, head.held[-1]]
    bounds = {
        page: float(torch.max(query * head.k[i].amax(0), query * head.k[i].amin(0)).sum())
        for page, i in pages.items()
    }
    return [bounds[head.positions[i] // 16] for i in head.held]


def keydiff(head, **_):
    keys = head.k[head.held]
    anchor = (keys / keys.norm(dim=-1, keepdim=True)).mean(0)
    return (-torch.cosine_similarity(keys, anchor[None])).tolist()


def _hash(x):
    for _ in range(3):
        x = (x ^ x >> 16) * 0x45D9F3B % 2**32
    return x ^ x >> 16


SCORES = {
    "snapkv": snapkv,
    "adakv": snapkv,
    "pyramidkv": snapkv,
    "restkv": restkv,
    "quest": quest,
    "keydiff": keydiff,
    "tova": lambda heads, **_: sum(h.attention(1).sum((0, 1)) for h in heads).tolist(),
    "h2o": lambda head, **_: head.total[head.held].tolist(),
    "lru": lambda head, **_: head.used[head.held].tolist(),
    "streaming": lambda head, **_: [head.positions[i] < 4 for i in head.held],
    "random": lambda rules, head, **_: [
        _hash(head.positions[i] ^ _hash(rules.seed)) // 256 for i in head.held
    ],
}


def _pyramid(rules, num_forced, grown, num_layers, state):
    """Hand out the unprotected entries one by one, each to the layer furthest below its share."""
    held = [count + grown for count in state.get("counts", [0] * num_layers)]
    shares = [39 - 38 * layer / max(num_layers - 1, 1) for layer in range(num_layers)]
    counts = [max(num_forced, 1)] * num_layers
    while sum(counts) < rules.capacity * num_layers:
        open_layers = [layer for layer in range(num_layers) if counts[layer] < held[layer]]
        counts[max(open_layers, key=lambda i: shares[i] / (counts[i] - num_forced + 0.5))] += 1
    state["counts"] = counts
    return counts


def cut(rules, heads, count, layer, projection):
    early = count < rules.prompt
    policy = "keydiff" if early and rules.asks and not rules.probe else rules.policy
    rankings = []
    for h, head in enumerate(heads):
        scores = SCORES[policy](rules=rules, head=head, heads=heads, projection=projection[:, h])
        entries = [
            (position in rules.fixed or position >= count - rules.recent, score, i, h)
            for i, score in zip(head.held, scores, strict=True)
            if (position := head.positions[i]) < count
        ]
        rankings.append(sorted(entries, reverse=True))
    counts = [rules.carried if early else rules.capacity] * len(heads)
    if policy == "adakv" and not early:
        sure = rules.capacity // 5
        rest = sorted(
            (entry for ranking in rankings for entry in ranking[sure:]),
            key=lambda e: (-e[0], 0 if e[0] else -e[1], e[3]),
        )
        winners = [h for *_, h in rest[: (rules.capacity - sure) * len(heads)]]
        counts = [sure + winners.count(h) for h in range(len(heads))]
    if policy == "pyramidkv" and not early:
        state = vars(heads[0]).setdefault("pyramid", {})
        grown = rules.interval if state else len(rankings[0])
        num_forced = sum(forced for forced, *_ in rankings[0])
        counts = [_pyramid(rules, num_forced, grown, layer[1], state)[layer[0]]] * len(heads)
    for head, ranking, kept in zip(heads, rankings, counts, strict=True):
        head.held = sorted(i for _, _, i, _ in ranking[:kept])
