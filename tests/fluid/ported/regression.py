"""A line through house prices, in a loop of its own."""

import corpora
import numpy as np

import graphdrop as fluid

x = fluid.data(name="x", shape=[None, 13], dtype="float32")
y = fluid.data(name="y", shape=[None, 1], dtype="float32")
price = fluid.layers.fc(input=x, size=1, act=None)
cost = fluid.layers.huber_loss(input=price, label=y, delta=1.0)
loss = fluid.layers.mean(x=cost)

main = fluid.default_main_program()
test = main.clone(for_test=True)
decay = fluid.regularizer.L2Decay(regularization_coeff=1e-4)
fluid.optimizer.SGDOptimizer(learning_rate=0.2, regularization=decay).minimize(loss)

exe = fluid.Executor("cpu")
features, prices = (np.array([row[i] for row in corpora.houses()], "float32") for i in (0, 1))
for _ in range(100):
    exe.run(main, feed={"x": features[:150], "y": prices[:150]}, fetch_list=[loss])
(error,) = exe.run(test, feed={"x": features[150:], "y": prices[150:]}, fetch_list=[loss])
assert float(error) < 0.01
