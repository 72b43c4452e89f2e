"""A GAN, with two optimizers and noise keyed by example: hvdtrain run -np 2 examples/custom_loop.py"""

import keras
import numpy as np
import tensorflow as tf

import hvdtrain

world = hvdtrain.init(seed=0)


def network(inputs: int) -> keras.Model:
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])


generator, critic = network(4), network(1)
g_optimizer, d_optimizer = (hvdtrain.DistributedOptimizer(keras.optimizers.Adam(2e-3, 0.5)) for _ in range(2))

loop = hvdtrain.Loop(
    np.random.normal(2.0, 0.5, size=(8192, 1)),
    state={"generator": generator, "critic": critic, "g_optimizer": g_optimizer, "d_optimizer": d_optimizer},
    batch_size=128,
    epochs=8,
    run_dir="runs/custom_loop",
)


@loop.step
def train(batch: hvdtrain.Batch) -> dict[str, tf.Tensor]:
    noise = keras.random.normal((tf.shape(batch.data)[0], 4))
    with tf.GradientTape(persistent=True) as tape:
        real, fake = critic(batch.data), critic(generator(noise))
        d_loss = batch.mean(tf.nn.softplus(-real) + tf.nn.softplus(fake))
        g_loss = batch.mean(tf.nn.softplus(-fake))
    d_gradients = tape.gradient(d_loss, critic.trainable_weights)
    g_gradients = tape.gradient(g_loss, generator.trainable_weights)
    d_optimizer.apply(d_gradients, critic.trainable_weights)
    g_optimizer.apply(g_gradients, generator.trainable_weights)
    return {"loss": d_loss + g_loss, "d_loss": d_loss, "g_loss": g_loss}


fixed_noise = np.random.normal(size=(1000, 4))
for batch in loop:
    train(batch)
    if batch.ends_epoch:
        loop.record(sample_mean=hvdtrain.predict(generator, fixed_noise, batch_size=1000).mean())
