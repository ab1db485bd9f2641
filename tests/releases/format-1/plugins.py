import random
import zlib


def scrambled(completion):
    return zlib.crc32(completion.encode()) % 1000 / 1000


class Nagging:
    def reset(self, row):
        self.asked = 0
        return str(random.randrange(10))

    def step(self, reply):
        self.asked += 1
        return f"{self.asked}?", reply.count("a"), self.asked == 3
