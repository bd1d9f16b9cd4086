"""Word vectors from an n-gram model, whose three inputs share one table."""

import corpora
import numpy as np

import graphdrop as fluid

words = [fluid.layers.data(name=f"word{place}", shape=[1], dtype="int64") for place in range(4)]
start = fluid.initializer.Normal(scale=0.5, seed=7)
table = fluid.ParamAttr(name="table", initializer=start, learning_rate=2.0)
vectors = [
    fluid.layers.embedding(input=word, size=[corpora.WORDS, 8], is_sparse=True, param_attr=table)
    for word in words[:3]
]
hidden = fluid.layers.fc(input=vectors, size=32, act="tanh")
logits = fluid.layers.fc(input=hidden, size=corpora.WORDS)
loss = fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(logits=logits, label=words[3]))
_, guess = fluid.layers.topk(input=logits, k=1)
likeness = fluid.layers.cos_sim(X=vectors[0], Y=vectors[1])

main = fluid.default_main_program()
test = main.clone(for_test=True)
fluid.optimizer.AdagradOptimizer(learning_rate=0.1).minimize(loss)

exe = fluid.Executor("cpu")
fluid.fit(exe, main, corpora.ngrams, epochs=5, batch_size=32)

feed = {f"word{place}": np.array([[3 + 2 * place]]) for place in range(4)}
following, cosine = exe.run(test, feed=feed, fetch_list=[guess, likeness])
learned = main.state["table"]
units = learned / np.linalg.norm(learned, axis=1, keepdims=True)
assert following.item() == 9
assert abs(cosine.item() - units[3] @ units[5]) < 1e-5
