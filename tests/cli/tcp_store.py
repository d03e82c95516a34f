"""tcp_store.py HOST PORT: the four queries of torchrun's store that Shardwise makes."""

import socketserver
import struct
import sys

VALIDATE, SET, GET, CHECK = 0, 1, 3, 5
values = {}


class Client(socketserver.StreamRequestHandler):
    def number(self):
        return struct.unpack("<Q", self.rfile.read(8))[0]

    def text(self):
        return self.rfile.read(self.number())

    def handle(self):
        assert self.rfile.read(5) == struct.pack("<BI", VALIDATE, 0x3C85F7CE)
        while query := self.rfile.read(1):
            if query[0] == SET:
                key = self.text()
                values[key] = self.text()
            elif query[0] == GET:
                value = values[self.text()]
                self.wfile.write(struct.pack("<Q", len(value)) + value)
            else:
                assert query[0] == CHECK
                keys = [self.text() for _ in range(self.number())]
                self.wfile.write(bytes([not all(key in values for key in keys)]))


with socketserver.ThreadingTCPServer((sys.argv[1], int(sys.argv[2])), Client) as server:
    print("listening", flush=True)
    server.serve_forever()
