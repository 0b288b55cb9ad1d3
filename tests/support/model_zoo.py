"""Models written without regard to fitlight, as their authors would write them. Each reads four features by default."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import weight_norm
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class FunctionalModule(nn.Module):
    """A module with the attributes `layers`, whose forward pass is `forward_function(module, x)`."""

    def __init__(self, forward_function, **layers):
        super().__init__()
        self.forward_function = forward_function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.forward_function(self, x)


class Encoder(nn.Module):
    """Torch's Transformer encoder. `pool` is applied to its [series, time, width] outputs."""

    def __init__(
        self, feature_count=4, width=8, head_count=2, is_causal=True, pool=lambda hidden: hidden, **layer_options
    ):
        super().__init__()
        self.embedding = nn.Linear(feature_count, width)
        self.out = nn.Linear(width, 1)
        layer = nn.TransformerEncoderLayer(width, head_count, 2 * width, **{"batch_first": True, **layer_options})
        self.layers = nn.TransformerEncoder(layer, num_layers=2, enable_nested_tensor=False)
        self.register_buffer("positions", torch.randn(500, width))
        self.is_causal = is_causal
        self.pool = pool
        self.series_dim = 0 if layer.self_attn.batch_first else 1

    def forward(self, x):
        step_count = x.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(step_count, x.device, x.dtype) if self.is_causal else None
        hidden = (self.embedding(x) + self.positions[:step_count]).transpose(0, self.series_dim)
        return self.out(self.pool(self.layers(hidden, mask).transpose(0, self.series_dim)))


class CausalSelfAttention(nn.Module):
    """Multi-head attention, implemented in one of `ATTENTION_STYLES`."""

    def __init__(self, width, head_count, style):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.head_count = head_count
        self.style = style

    def forward(self, x):
        batch_size, step_count, width = x.size()
        q, k, v = (
            part.view(batch_size, step_count, self.head_count, -1).transpose(1, 2)
            for part in self.qkv(x).split(width, dim=2)
        )
        is_future = torch.ones(step_count, step_count, dtype=torch.bool, device=x.device).triu(1)
        distance = torch.arange(step_count, device=x.device) - torch.arange(step_count, device=x.device)[:, None]
        if self.style == "matmul":
            scores = (q @ k.transpose(-2, -1)) / math.sqrt(k.size(-1))
            y = F.softmax(scores.masked_fill(is_future, float("-inf")), dim=-1) @ v
        elif self.style == "einsum":
            scores = torch.einsum("bhqd,bhkd->bhqk", q, k) + 0.3 * distance - 1e9 * is_future
            y = torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)
        elif self.style == "bmm":
            q, k, v = (part.contiguous().view(batch_size * self.head_count, step_count, -1) for part in (q, k, v))
            scores = torch.bmm(q, k.transpose(1, 2))
            rows, columns = torch.triu_indices(step_count, step_count, offset=1)
            scores[:, rows, columns] = float("-inf")
            y = torch.bmm(F.softmax(scores, dim=2), v).view(batch_size, self.head_count, step_count, -1)
        elif self.style == "band":
            y = F.scaled_dot_product_attention(q, k, v, attn_mask=~is_future & (distance > -3))
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.projection(y.transpose(1, 2).contiguous().view(batch_size, step_count, width))


class Decoder(nn.Module):
    """A two-layer, pre-norm Transformer decoder with learned positions."""

    def __init__(self, style, feature_count=4, width=8, head_count=2):
        super().__init__()
        self.embedding = nn.Linear(feature_count, width)
        self.position_embedding = nn.Embedding(500, width)
        self.out = nn.Linear(width, 1)
        self.attention_layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), CausalSelfAttention(width, head_count, style)) for _ in range(2)
        )
        self.feedforward_layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(2)
        )

    def forward(self, x):
        hidden = self.embedding(x) + self.position_embedding(torch.arange(x.size(1), device=x.device))
        for attention, feedforward in zip(self.attention_layers, self.feedforward_layers, strict=True):
            hidden = hidden + attention(hidden)
            hidden = hidden + feedforward(hidden)
        return self.out(hidden)


class TrimEnd(nn.Module):
    """A layer that drops the last `size` steps, which makes a symmetrically padded convolution causal."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x[:, :, : -self.size].contiguous()


class TCN(nn.Module):
    def __init__(self, feature_count=4, width=6, level_count=2, kernel_size=3):
        super().__init__()
        self.embedding = nn.Conv1d(feature_count, width, 1)
        self.out = nn.Linear(width, 1)
        self.blocks = nn.ModuleList()
        for level in range(level_count):
            padding = (kernel_size - 1) * 2**level
            layers = []
            for _ in range(2):
                convolution = weight_norm(nn.Conv1d(width, width, kernel_size, padding=padding, dilation=2**level))
                layers += [convolution, TrimEnd(padding), nn.ReLU(inplace=True), nn.Dropout(0.2)]
            self.blocks.append(nn.Sequential(*layers))

    def forward(self, x):
        hidden = self.embedding(x.transpose(1, 2))
        for block in self.blocks:
            hidden = torch.relu(block(hidden) + hidden)
        return self.out(hidden.transpose(1, 2))


class ConvLSTM(nn.Module):
    def __init__(self, feature_count=4, width=6):
        super().__init__()
        self.conv = nn.Conv1d(feature_count, width, 3)
        self.norm = nn.BatchNorm1d(width)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.out = nn.Linear(width, 1)

    def forward(self, x):
        hidden = F.relu(self.norm(self.conv(F.pad(x.permute(0, 2, 1), (2, 0)))))
        return self.out(self.lstm(hidden.permute(0, 2, 1))[0])


class PackedLSTM(nn.Module):
    """An LSTM over packed series, which predicts from its final state or from its last output."""

    def __init__(self, uses_final_state):
        super().__init__()
        self.rnn = nn.LSTM(4, 6, 2, batch_first=True)
        self.out = nn.Linear(6, 1)
        self.uses_final_state = uses_final_state

    def forward(self, x, lengths):
        outputs, (hidden_state, _) = self.rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        if self.uses_final_state:
            return self.out(hidden_state[-1])
        return self.out(pad_packed_sequence(outputs, batch_first=True)[0][torch.arange(len(x)), lengths - 1])


class PlainGRU(nn.Module):
    """The FIT paper's model."""

    def __init__(self, feature_count=4, width=6):
        super().__init__()
        self.rnn = nn.GRU(feature_count, width, batch_first=True)
        self.head = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(), nn.Linear(width, 1))

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


def make_gru_model(forward_function, input_size=4, head_width=6, **gru_options):
    """Return a module with a six-unit GRU `rnn` and a linear head `out`, which `forward_function` runs."""
    rnn = nn.GRU(input_size, 6, **{"batch_first": True, **gru_options})
    return FunctionalModule(forward_function, rnn=rnn, out=nn.Linear(head_width, 1))


def make_linear_model(build_features, width):
    """Return a module that applies tanh and a linear head to the `width` columns of `build_features(x)`."""
    return FunctionalModule(lambda net, x: net.out(build_features(x).tanh()), out=nn.Linear(width, 1))


def append_lagged_in_place(x):
    """Return `x` with four more columns, which are lagged by two steps and written through views."""
    lagged = torch.zeros_like(x)
    lagged[:, 2:] = x[:, :-2]
    lagged[..., 0] *= x[..., 1]
    return torch.cat([x, lagged], -1)


def multiply_by_rolled(x):
    previous = x.roll(1, 1)
    previous[:, 0] = 0
    return x * previous


def run_cell_loop(net, x):
    hidden = x.new_zeros(len(x), 6)
    for step_input in x.unbind(1):
        hidden = net.cell(step_input, hidden)
    return net.out(hidden)


def count_steps(x):
    """Return the length of each prefix of `x`, shaped [time, 1]."""
    return torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]


ATTENTION_STYLES = ("matmul", "einsum", "bmm", "band", "fused")
RECURRENT_MODELS = {
    "paper's GRU": PlainGRU,
    "GRU, each step": lambda: make_gru_model(lambda net, x: net.out(net.rnn(x)[0]), num_layers=2),
    "GRU, final state": lambda: make_gru_model(lambda net, x: net.out(net.rnn(x)[1].squeeze(0)).squeeze(-1)),
    "GRU, time first": lambda: make_gru_model(
        lambda net, x: net.out(net.rnn(x.transpose(0, 1))[0][-1].tanh()), batch_first=False
    ),
    "GRU, derived columns": lambda: make_gru_model(
        lambda net, x: net.out(net.rnn(torch.cat([x, x[..., :1] * x[..., 1:2]], 2))[0]), input_size=5
    ),
    "GRU, columns reordered": lambda: make_gru_model(
        lambda net, x: net.out(net.rnn(torch.cat([x[..., 2:], x[..., :2]], 2))[0])
    ),
    "GRU, units reordered": lambda: make_gru_model(
        lambda net, x: net.out(torch.cat(net.rnn(x)[0].chunk(2, -1)[::-1], -1))
    ),
    "packed, final state": lambda: PackedLSTM(uses_final_state=True),
    "packed, last output": lambda: PackedLSTM(uses_final_state=False),
    "LSTM, projected": lambda: FunctionalModule(
        lambda net, x: net.out(net.rnn(x)[0]), rnn=nn.LSTM(4, 6, proj_size=3, batch_first=True), out=nn.Linear(3, 1)
    ),
    "RNN, learned initial state": lambda: FunctionalModule(
        lambda net, x: net.rnn(x, net.initial_state.expand(-1, len(x), -1).contiguous())[0].sum(-1),
        rnn=nn.RNN(4, 6, nonlinearity="relu", batch_first=True),
        initial_state=nn.Parameter(torch.randn(1, 1, 6)),
    ),
}
"""Factories of the models that are converted to a `Recurrent`."""
CAUSAL_MODELS = {
    "encoder": Encoder,
    "encoder, time first, norm first": lambda: Encoder(batch_first=False, norm_first=True, activation="gelu"),
    "encoder, last step": lambda: Encoder(pool=lambda hidden: hidden[:, -1]),
    "encoder, mean": lambda: Encoder(pool=lambda hidden: hidden.mean(1)),
    **{f"attention, {style}": lambda style=style: Decoder(style) for style in ATTENTION_STYLES},
    "attention with weights": lambda: FunctionalModule(
        lambda net, x: net.attention(x, x, x, attn_mask=(count_steps(x) < count_steps(x).T))[0].sum(-1),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
    ),
    "TCN": TCN,
    "convolution and LSTM": ConvLSTM,
    "depthwise, edge padded, max pooled": lambda: FunctionalModule(
        lambda net, x: net.conv(F.pad(x.mT, (4, 0), "replicate")).amax(2).sum(1), conv=nn.Conv1d(4, 4, 3, 1, 0, 2, 4)
    ),
    "convolution, step index": lambda: FunctionalModule(
        lambda net, x: net.conv(F.pad((x / count_steps(x)).mT, (1, 0)))[:, 0] * x[:, :1, 0], conv=nn.Conv1d(4, 2, 2)
    ),
    "GRU, skip": lambda: make_gru_model(lambda net, x: net.out(torch.cat([net.rnn(x)[0], x], -1)), head_width=10),
    "GRU, statics": lambda: make_gru_model(
        lambda net, x: net.out(torch.cat([net.rnn(x)[1][-1], x[:, 0, 2:]], -1)), head_width=8
    ),
    "GRU, initial state from input": lambda: make_gru_model(
        lambda net, x: net.out(net.rnn(x, x[None, :, 0, :2].repeat(1, 1, 3))[0])
    ),
    "GRU, delayed": lambda: make_gru_model(
        lambda net, x: net.out(net.rnn(F.pad(x, (0, 0, 1, 0))[:, :-1])[0]) + x[..., :1]
    ),
    "GRU, pooled": lambda: make_gru_model(lambda net, x: net.out(net.rnn(x)[0].max(dim=1).values)),
    "differences": lambda: make_linear_model(lambda x: torch.cat([x, x.diff(dim=1, prepend=x[:, :1])], -1), 8),
    "shift in place": lambda: make_linear_model(append_lagged_in_place, 8),
    "roll": lambda: make_linear_model(multiply_by_rolled, 4),
    "running mean and maximum": lambda: make_linear_model(lambda x: x.cumsum(1) / count_steps(x) - x.cummax(1)[0], 4),
    "rolling mean": lambda: make_linear_model(lambda x: F.avg_pool1d(F.pad(x.mT, (2, 0)), 3, 1).mT, 4),
    "rolling variance": lambda: make_linear_model(lambda x: F.pad(x, (0, 0, 3, 0)).unfold(1, 4, 1).var(-1), 4),
    "flattened rows": lambda: FunctionalModule(
        lambda net, x: net.out(x.reshape(-1, 4).relu()).view(len(x), -1), out=nn.Linear(4, 1)
    ),
    "last step": lambda: make_linear_model(lambda x: x[:, -1] * x[:, -1:, [1, 0, 3, 2]].squeeze(1), 4),
}
"""Factories of the other models that can be replayed."""
UNTRACEABLE_MODELS = {
    "not causal": lambda: Encoder(is_causal=False, pool=lambda hidden: hidden[:, -1]),
    "bidirectional": lambda: make_gru_model(
        lambda net, x: net.out(net.rnn(x)[0][:, -1]), head_width=12, bidirectional=True
    ),
    "loops over the steps": lambda: make_linear_model(lambda x: sum(x.unbind(1)), 4),
    "`gru_cell`": lambda: FunctionalModule(run_cell_loop, cell=nn.GRUCell(4, 6), out=nn.Linear(6, 1)),
    "window of its last steps": lambda: make_linear_model(lambda x: x[:, -3:].mean(1), 4),
    "depends on the series length": lambda: make_linear_model(lambda x: x.sum(1) / x.shape[1], 4),
    "depends on the values": lambda: make_linear_model(lambda x: x[:, -1] if x.isfinite().all() else x[:, 0], 4),
    "outside torch": lambda: make_linear_model(lambda x: x[:, -1] + torch.tensor(x.detach().tolist())[:, 0], 4),
    "`_softmax`": lambda: make_linear_model(lambda x: (x.softmax(1) * x).sum(1), 4),
    "more steps follow": lambda: FunctionalModule(
        lambda net, x: net.conv(x.mT)[..., -1], conv=nn.Conv1d(4, 1, 3, padding=1)
    ),
}
"""Factories of the models that fall back to whole prefixes, by a phrase of their `explainer.path`."""
