"""An LSTM learns to write, a character at a time, from the help text that ships with Python."""

from pydoc_data.topics import topics

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F

LENGTH, STEPS = 32, 300

gl.seed(0)
text = " ".join(word for topic in topics.values() for word in topic.split() if word.isalpha())
alphabet, ids = np.unique(list(text.lower()), return_inverse=True)

# A row's target is the same row, one character on.
rows = ids[: len(ids) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
train, test = [(part[:, :-1], part[:, 1:]) for part in (rows[:-512], rows[-512:])]

embedding, lstm = nn.Embedding(len(alphabet), 32), nn.LSTM(32, 128)
head = nn.Linear(128, len(alphabet))
model = nn.Sequential(embedding, lstm, nn.EveryStep(), head)
optimizer = optim.Adam(model.parameters(), optim.warmup_cosine(2e-2, STEPS), max_grad_norm=1.0)
gl.fit(model, train, loss=F.cross_entropy, optimizer=optimizer, steps=STEPS, batch_size=32)

loss = gl.evaluate(model, test, loss=F.cross_entropy)["loss"]
frequencies = np.bincount(ids) / len(ids)
loss_of_frequencies = -(frequencies * np.log(frequencies)).sum()
print(f"Loss on new text {loss:.2f}; letter frequencies alone get {loss_of_frequencies:.2f}.")


@gl.compile
def write_next(character, state, temperature):
    output, state = lstm(embedding(character), state)
    # The largest logit under Gumbel noise is a draw from the softmax.
    noise = -gl.log(-gl.log(gl.random.uniform(size=len(alphabet))))
    return (head(output) + temperature * noise).argmax(-1), state


character, state, written = gl.zeros((1, 1), "int32"), (gl.zeros((1, 1, 128)),) * 2, []
with gl.no_grad():
    for _ in range(300):
        character, state = write_next(character, state, 0.6)
        written.append(alphabet[character.item()])
print("".join(written))
