"""NAME: the reward program of `shoal.train`. It asks the calling script, at that abstract socket."""

import socket
import sys

if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as script:
        script.connect("\0" + sys.argv[1])
        with script.makefile() as answers:
            for sample in sys.stdin.buffer:
                script.sendall(sample)
                if not (answer := answers.readline()):
                    sys.exit(1)
                print(answer, end="", flush=True)
