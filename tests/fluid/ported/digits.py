"""A convolutional network on digits."""

import corpora
import numpy as np

import graphdrop as fluid

image = fluid.layers.data(name="image", shape=[1, 8, 8], dtype="float32")
label = fluid.layers.data(name="label", shape=[1], dtype="int64")
pooled = fluid.nets.simple_img_conv_pool(
    input=image, num_filters=8, filter_size=3, pool_size=2, pool_stride=2, act="relu"
)
hidden = fluid.layers.reshape(x=fluid.layers.batch_norm(pooled), shape=[-1, 72], inplace=True)
hidden = fluid.layers.dropout(x=hidden, dropout_prob=0.1)
chances = fluid.layers.fc(input=hidden, size=10, act="softmax")
loss = fluid.layers.mean(fluid.layers.cross_entropy(input=chances, label=label))
accuracy = fluid.layers.accuracy(input=chances, label=label)

main = fluid.default_main_program()
test = main.clone(for_test=True)
fluid.optimizer.RMSProp(learning_rate=0.01).minimize(loss)

exe = fluid.Executor("cpu")
fluid.fit(exe, main, corpora.digits, epochs=15, batch_size=32)

images, labels = (np.array([row[i] for row in corpora.digits()]) for i in (0, 1))
feed = {"image": images.reshape(-1, 1, 8, 8).astype("float32"), "label": labels[:, None]}
(share,) = exe.run(test, feed=feed, fetch_list=[accuracy])
assert float(share) > 0.9
