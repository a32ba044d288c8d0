"""The workloads' models in PyTorch."""

from collections import OrderedDict

from torch import nn
from torch.nn import functional as F

from benchmarks import workloads


class Classifier(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs, outputs, 3, padding=1) for inputs, outputs in workload.convolutions
        )
        self.linears = nn.ModuleList(nn.Linear(*features) for features in workload.linears)

    def forward(self, x):
        if self.convolutions:
            # Memory stays channels last, so neither permute copies.
            x = x.permute(0, 3, 1, 2)
            for convolution in self.convolutions:
                x = F.max_pool2d(F.relu(convolution(x)), 2)
            x = x.permute(0, 2, 3, 1).flatten(1)
        *hidden, last = self.linears
        for linear in hidden:
            x = F.relu(linear(x))
        return last(x)


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.attention_norm = nn.LayerNorm(width)
        self.attention = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "output": nn.Linear(width, width)}
        )
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict(
            {"hidden": nn.Linear(width, 4 * width), "output": nn.Linear(4 * width, width)}
        )

    def forward(self, x):
        batch, time, width = x.shape
        query, key, value = (  # each [batch, heads, time, width / heads]
            part.view(batch, time, self.heads, -1).transpose(1, 2)
            for part in self.attention.qkv(self.attention_norm(x)).split(width, -1)
        )
        dropout = self.drop.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        x = x + self.drop(self.attention.output(mixed.transpose(1, 2).reshape(batch, time, width)))
        hidden = F.gelu(self.mlp.hidden(self.mlp_norm(x)), approximate="tanh")
        return x + self.drop(self.mlp.output(hidden))


class GPT(nn.Module):
    def __init__(self, workload, dropout=0.0):
        super().__init__()
        self.token_embedding = nn.Embedding(workload.vocab_size, workload.width)
        self.position_embedding = nn.Embedding(workload.context, workload.width)
        for embedding in self.token_embedding, self.position_embedding:
            nn.init.normal_(embedding.weight, std=0.02)
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.Sequential(
            *(Block(workload.width, workload.heads, dropout) for _ in range(workload.layers))
        )
        self.final_norm = nn.LayerNorm(workload.width)

    def forward(self, tokens):
        x = self.blocks(self.drop(self.token_embedding(tokens) + self.position_embedding.weight))
        return F.linear(self.final_norm(x), self.token_embedding.weight)


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if inputs != outputs:
            shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x):
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return residual.add_(self.downsample(x)).relu_()


class ResidualNetwork(nn.Sequential):
    def __init__(self, workload):
        first, last = workload.stages[0], workload.stages[-1]
        stem = nn.Conv2d(workload.input_shape[-1], first, 3, padding=1, bias=False)
        layers = OrderedDict(conv1=stem, bn1=nn.BatchNorm2d(first), relu=nn.ReLU(inplace=True))
        for name, inputs, outputs in workload.blocks:
            stage = layers.setdefault(name.partition(".")[0], nn.Sequential())
            stage.append(ResidualBlock(inputs, outputs))
        layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
        layers.update(fc=nn.Linear(last, workload.classes))
        super().__init__(layers)

    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


class RecurrentNetwork(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.lstm = nn.LSTM(workload.width, workload.width, workload.layers, batch_first=True)
        self.head = nn.Linear(workload.width, workload.classes)

    def forward(self, x):
        _, (hidden, _) = self.lstm(x)
        return self.head(hidden[-1])


MODELS = {
    workloads.Classifier: Classifier,
    workloads.LanguageModel: GPT,
    workloads.ResidualNetwork: ResidualNetwork,
    workloads.RecurrentNetwork: RecurrentNetwork,
}
