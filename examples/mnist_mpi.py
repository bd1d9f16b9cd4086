"""Train mnist.py's network on several ranks: mpiexec -n 2 python examples/mnist_mpi.py

Any number of ranks takes the same steps, to rounding, and resumes the checkpoint of any other.
"""

from digits import digits_parser, load_digits
from mnist import BATCH, build

import graphdrop as gd


def main():
    options = digits_parser(__doc__, epochs=25).parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    program = gd.distributed.data_parallel(build(seed=0))
    executor = gd.Executor(options.device)
    train_x, train_y, test_x, test_y = load_digits(options.data)

    history = gd.fit(
        executor,
        program,
        (train_x, train_y),
        epochs=options.epochs,
        batch_size=BATCH,  # Of the whole job: each rank takes its share.
        checkpoint=options.out / "mnist_mpi.safetensors",
        resume=True,
    )
    scores = gd.evaluate(executor, program, (test_x, test_y), batch_size=BATCH)
    if gd.distributed.rank() == 0:
        print("loss by epoch:", *(f"{loss:.4f}" for loss in history["loss"]))
        print(f"test error {1 - scores['accuracy']:.2%} on {gd.distributed.world_size()} ranks")


if __name__ == "__main__":
    main()
