"""A conditional GAN in the classic style: a Python loop of predict_on_batch and train_on_batch."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
LATENT, CLASSES, BATCH = 4, 3, 7
images = rng.uniform(-1, 1, (30, 6, 6, 1)).astype("float32")
classes = rng.integers(0, CLASSES, (30, 1))

noise, label = keras.Input((LATENT,)), keras.Input((1,), dtype="int32")
h = layers.multiply([noise, layers.Flatten()(layers.Embedding(CLASSES, LATENT)(label))])
h = layers.BatchNormalization(momentum=0.8)(layers.LeakyReLU(0.2)(layers.Dense(8)(h)))
generator = keras.Model([noise, label], layers.Reshape((6, 6, 1))(layers.Dense(36, activation="tanh")(h)))

image, label = keras.Input((6, 6, 1)), keras.Input((1,), dtype="int32")
planes = layers.Reshape((6, 6, 1))(layers.Embedding(CLASSES, 36)(label))
h = layers.LeakyReLU(0.2)(layers.Conv2D(4, 3, strides=2)(layers.concatenate([image, planes])))
h = layers.Dropout(0.3)(layers.Flatten()(h))
discriminator = keras.Model([image, label], layers.Dense(1, activation="sigmoid")(h))
discriminator.compile(keras.optimizers.SGD(0.05, momentum=0.5), "binary_crossentropy", metrics=["accuracy"])

noise, label = keras.Input((LATENT,)), keras.Input((1,), dtype="int32")
combined = keras.Model([noise, label], discriminator([generator([noise, label]), label]))
combined.compile(keras.optimizers.SGD(0.05, momentum=0.5), "binary_crossentropy")

valid, fake = np.ones((BATCH, 1)), np.zeros((BATCH, 1))
losses = []
for step in range(4):
    rows = rng.integers(0, len(images), BATCH)
    z = rng.normal(size=(BATCH, LATENT)).astype("float32")
    generated = generator.predict_on_batch([z, classes[rows]])

    discriminator.trainable = True
    on_real = discriminator.train_on_batch([images[rows], classes[rows]], valid)
    on_fake = discriminator.train_on_batch([generated, classes[rows]], fake)
    discriminator.trainable = False
    g_loss = combined.train_on_batch([z, rng.integers(0, CLASSES, (BATCH, 1))], valid)

    d_loss = 0.5 * np.add(on_real, on_fake)
    print(f"{step} [D loss: {d_loss[0]:.4f}] [G loss: {g_loss:.4f}]")
    losses += [d_loss, g_loss]

score = discriminator.test_on_batch([images[:5], classes[:5]], valid[:5])
result = [*generator.get_weights(), *discriminator.get_weights(), *losses, *score]
