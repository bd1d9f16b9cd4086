"""An LSTM that reads reviews of any length."""

import corpora

import graphdrop as fluid

words = fluid.layers.data(name="words", shape=[8], dtype="int64")
length = fluid.data(name="length", shape=[None], dtype="int64")
label = fluid.layers.data(name="label", shape=[1], dtype="int64")
vectors = fluid.layers.embedding(input=words, size=[corpora.WORDS, 8])
_, (last, _) = fluid.layers.lstm(vectors, 16, sequence_length=length)
last = fluid.layers.dropout(last[0], dropout_prob=0.1)
chances = fluid.layers.fc(input=last, size=2, act="softmax")
loss = fluid.layers.mean(fluid.layers.cross_entropy(input=chances, label=label))
accuracy = fluid.layers.accuracy(input=chances, label=label)

main = fluid.default_main_program()
test = main.clone(for_test=True)
clip = 1.0
fluid.optimizer.Adam(learning_rate=0.02, grad_clip=clip).minimize(loss)

exe = fluid.Executor("cpu")
padded = [((ids + [0] * 8)[:8], len(ids), verdict) for ids, verdict in corpora.reviews()]
fluid.fit(exe, main, lambda: padded, epochs=10, batch_size=32)

share = fluid.evaluate(exe, test, lambda: padded, {"share": accuracy})["share"]
assert float(share) > 0.95
