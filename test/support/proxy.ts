/** A byte-for-byte proxy that can hold one message, to stop a process at an exact point. */
import { once } from 'node:events';
import { connect, createServer, type AddressInfo, type NetConnectOpts, type Socket } from 'node:net';
import { join } from 'node:path';
import { Transform } from 'node:stream';
import { tempDir } from './tasks';

interface Hold {
  /** `before` is the last of what the same connection sent earlier. */
  matches(sent: string, before: string): boolean;
  /** Whether the message goes through, and its answer is held instead. */
  answer: boolean;
  reached: boolean;
  release(): void;
  released: Promise<void>;
}

async function startProxy(target: NetConnectOpts, address: { path: string } | { host: string; port: 0 }) {
  const armed = new Set<Hold>();
  let flowing = Promise.resolve();
  const sockets = new Set<Socket>();
  const server = createServer({ allowHalfOpen: true }, (client) => {
    const upstream = connect({ ...target, allowHalfOpen: true });
    let hold: Hold | undefined;
    let before = '';
    const gate = (answer: boolean) =>
      new Transform({
        async transform(chunk, _encoding, done) {
          await flowing;
          if (!answer) {
            const sent = chunk.toString('latin1');
            hold ??= [...armed].find(({ matches }) => matches(sent, before));
            before = (before + sent).slice(-4096);
          }
          armed.delete(hold);
          if (hold?.answer !== answer) return done(null, chunk);
          hold.reached = true;
          void hold.released.then(() => {
            hold = undefined;
            done(null, chunk);
          });
        },
      });
    client.pipe(gate(false)).pipe(upstream).pipe(gate(true)).pipe(client);
    const drop = () => [client, upstream].forEach((socket) => socket.destroy());
    // What a killed process was sending never arrives.
    client.on('end', () => hold && drop()).on('close', drop);
    for (const socket of [client, upstream]) sockets.add(socket.on('error', drop));
  });
  await once(server.listen(address), 'listening');
  return {
    address:
      'path' in address ? `unix://${address.path}` : `127.0.0.1:${(server.address() as AddressInfo).port}`,
    /** Holds the next message that `matches`, and all that follows it on its connection. */
    hold(matches: Hold['matches'], { answer = false } = {}) {
      const hold = { matches, answer, reached: false } as Hold;
      hold.released = new Promise((resolve) => (hold.release = resolve));
      armed.add(hold);
      return hold;
    },
    /** Passes nothing on, as if the server were stopped, until `over`. */
    stall(over: Promise<void>) {
      return (flowing = over);
    },
    close() {
      server.close();
      for (const socket of sockets) socket.destroy();
    },
  };
}

export type Proxy = Awaited<ReturnType<typeof startProxy>>;

/** Its address is a DOCKER_HOST. It is a socket in a private folder, so that it opens the engine to nobody else. */
export function proxyDocker() {
  const { protocol, pathname, hostname, port } = new URL(
    process.env.DOCKER_HOST || 'unix:///var/run/docker.sock',
  );
  const target = protocol === 'unix:' ? { path: pathname } : { host: hostname, port: Number(port) };
  return startProxy(target, { path: join(tempDir(), 'd.sock') });
}

/** Its address is a TEMPORAL_ADDRESS. */
export const proxyTemporal = (port: number) =>
  startProxy({ host: '127.0.0.1', port }, { host: '127.0.0.1', port: 0 });
