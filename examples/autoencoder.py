"""An autoencoder squeezes each Fashion-MNIST picture into 16 numbers, and draws it again."""

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

PICTURES = 20_000  # of 60,000, so that this takes seconds on a CPU

gl.seed(0)
(images, _), (test_images, _) = gl.data.fashion_mnist()
images, test_images = images[:PICTURES], test_images[:1000]

encoder = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 16))
decoder = nn.Sequential(
    nn.Linear(16, 7 * 7 * 16),
    nn.ReLU(),
    nn.Reshape(7, 7, 16),
    nn.ConvTranspose2d(16, 1, 4, stride=4),  # from 7x7 to 28x28
    nn.Sigmoid(),
)
model = nn.Sequential(encoder, decoder)
optimizer = optim.Adam(model.parameters(), lr=3e-3)
gl.fit(model, (images, images), loss=F.mse_loss, optimizer=optimizer, epochs=3, batch_size=100)

redrawn = gl.predict(model, test_images, batch_size=100)
error = np.mean((redrawn - test_images) ** 2)
error_of_mean = np.mean((images.mean(axis=0) - test_images) ** 2)

for row in np.hstack([test_images[0], redrawn[0]])[::2, :, 0]:
    print("".join(" .:*#"[round(4 * shade)] for shade in row))
print(f"Squared error on new pictures {error:.4f}; the average picture gets {error_of_mean:.4f}.")
