"""The smallest training loop: a network learns XOR, which no single layer can."""

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

gl.seed(0)
inputs = gl.tensor([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
targets = gl.tensor([[0.0], [1.0], [1.0], [0.0]])

model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


@gl.compile
def step(x, y):
    loss = F.binary_cross_entropy_with_logits(model(x), y)
    optimizer.minimize(loss)
    return loss


for number in range(301):
    loss = step(inputs, targets)
    if number % 100 == 0:
        print(f"step {number:3}: loss {loss.item():.4f}")

answers = F.sigmoid(model(inputs)).flatten().tolist()
for (a, b), answer in zip(inputs.tolist(), answers, strict=True):
    print(f"{a:.0f} xor {b:.0f} = {answer:.3f}")
