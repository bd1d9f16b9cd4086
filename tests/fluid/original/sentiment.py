"""An LSTM that reads reviews of any length."""

import corpora
from paddle import fluid

words = fluid.layers.data(name="words", shape=[1], dtype="int64", lod_level=1)
label = fluid.layers.data(name="label", shape=[1], dtype="int64")
vectors = fluid.layers.embedding(input=words, size=[corpora.WORDS, 8])
gates = fluid.layers.fc(input=vectors, size=4 * 16)
states, _ = fluid.layers.dynamic_lstm(input=gates, size=4 * 16, use_peepholes=False)
last = fluid.layers.sequence_last_step(input=states)
last = fluid.layers.dropout(last, dropout_prob=0.1)
chances = fluid.layers.fc(input=last, size=2, act="softmax")
loss = fluid.layers.mean(fluid.layers.cross_entropy(input=chances, label=label))
accuracy = fluid.layers.accuracy(input=chances, label=label)

main = fluid.default_main_program()
test = main.clone(for_test=True)
clip = fluid.clip.GradientClipByGlobalNorm(clip_norm=1.0)
fluid.optimizer.Adam(learning_rate=0.02, grad_clip=clip).minimize(loss)

exe = fluid.Executor(fluid.CPUPlace())
exe.run(fluid.default_startup_program())
feeder = fluid.DataFeeder(feed_list=[words, label], place=fluid.CPUPlace())
for _ in range(10):
    for samples in fluid.io.batch(corpora.reviews, batch_size=32)():
        exe.run(main, feed=feeder.feed(samples), fetch_list=[loss])

(share,) = exe.run(test, feed=feeder.feed(list(corpora.reviews())), fetch_list=[accuracy])
assert float(share) > 0.95
