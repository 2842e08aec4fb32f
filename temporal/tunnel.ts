import { once } from 'node:events';
import { createServer as createProxy } from 'node:http';
import { connect, createServer, type AddressInfo, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { LOOPBACK } from './dev-server';

const DEFAULT_PORT = 7233;
const REDIAL_MS = 250;
/** Then the caller gets its error, so that a long outage still shows in the log. */
const HOLD_MS = 60_000;

export interface Tunnel {
  address: string;
  close(): void;
}

/**
 * A way to one Temporal server that waits while the server is down, instead of refusing.
 *
 * The SDK's pollers back off to 12 s after refusals, and no option changes that, so trials would stand still for that
 * long after an outage had ended. TLS passes through untouched, and the tunnel leads nowhere else whatever it is asked.
 *
 * A `proxy` speaks HTTP CONNECT, so the server sees its own name in requests. A `relay` stands in for the server, and is
 * quicker by tens of milliseconds a step, because the SDK leaves Nagle's algorithm on when it has a proxy.
 */
export async function openTunnel(target: string, kind: 'proxy' | 'relay'): Promise<Tunnel> {
  const { hostname, port } = new URL(`tcp://${target.replace(/^\w+:\/\//, '')}`);
  const destination = { host: hostname.replace(/^\[|\]$/g, ''), port: Number(port) || DEFAULT_PORT };
  const callers = new Set<Duplex>();

  const dial = async (caller: Duplex): Promise<Socket | undefined> => {
    for (const giveUpAt = Date.now() + HOLD_MS; !caller.destroyed && Date.now() < giveUpAt;) {
      const server = connect({ ...destination, noDelay: true }).unref();
      try {
        await once(server, 'connect');
        return server;
      } catch {
        await sleep(REDIAL_MS, undefined, { ref: false });
      }
    }
    return undefined;
  };

  const join = async (caller: Duplex): Promise<void> => {
    callers.add(caller);
    caller.on('error', () => caller.destroy()).on('end', () => caller.destroy());
    caller.on('close', () => callers.delete(caller));
    const server = await dial(caller);
    if (!server) return void caller.destroy();
    if (caller.destroyed) return void server.destroy();
    server.on('error', () => server.destroy()).on('close', () => caller.destroy());
    caller.on('close', () => server.destroy());
    if (kind === 'proxy') caller.write('HTTP/1.1 200 OK\r\n\r\n');
    caller.pipe(server).pipe(caller);
  };

  const entrance =
    kind === 'relay'
      ? createServer({ noDelay: true }, (caller) => void join(caller))
      : createProxy((_request, response) => response.writeHead(405).end()).on(
          'connect',
          (_request, caller) => void join(caller),
        );
  await once(entrance.listen(0, LOOPBACK).unref(), 'listening');
  return {
    address: `${LOOPBACK}:${(entrance.address() as AddressInfo).port}`,
    close(): void {
      entrance.close();
      for (const caller of callers) caller.destroy();
    },
  };
}
