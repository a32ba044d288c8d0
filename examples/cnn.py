"""A convolutional network sorts Fashion-MNIST's clothes, with a rate that falls by the epoch."""

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

PICTURES = 10_000  # of 60,000, so that this takes seconds on a CPU
EPOCHS = 2

gl.seed(0)
(images, labels), test = gl.data.fashion_mnist()  # images are [count, 28, 28, 1]

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding="same"),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(16, 32, 3, padding="same", bias=False),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(7 * 7 * 32, 10),
)
optimizer = optim.AdamW(model.parameters(), lr=3e-3)
gl.fit(
    model,
    (images[:PICTURES], labels[:PICTURES]),
    loss=F.cross_entropy,
    optimizer=optimizer,
    epochs=EPOCHS,
    batch_size=50,
    metrics=["accuracy"],
    callbacks=[optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)],
)

accuracy = gl.evaluate(model, test, metrics=["accuracy"], batch_size=100)["accuracy"]
print(f"Test accuracy {accuracy:.1%}, where guessing gets 10%.")
