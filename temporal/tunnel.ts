import { once } from 'node:events';
import { connect, createServer, type AddressInfo, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { LOOPBACK } from './dev-server';

const DEFAULT_PORT = 7233;
const REDIAL_MS = 250;
/** Then the caller gets its error, so that a long outage still shows in the log. */
const HOLD_MS = 60_000;

export interface Tunnel {
  address: string;
  /** Where it leads, without the port. */
  serverName: string;
  close(): void;
}

/**
 * A way to one Temporal server that waits while the server is down, instead of refusing.
 *
 * The SDK's pollers back off to 12 s after refusals, and no option changes that, so trials would stand still for that
 * long after an outage had ended. TLS passes through untouched.
 * The SDK's `proxy` option could lead here too, but it leaves Nagle's algorithm on, which costs 80 ms an activity.
 */
export async function openTunnel(target: string): Promise<Tunnel> {
  const { hostname, port } = new URL(`tcp://${target.replace(/^\w+:\/\//, '')}`);
  const destination = { host: hostname.replace(/^\[|\]$/g, ''), port: Number(port) || DEFAULT_PORT };
  const callers = new Set<Socket>();

  const dial = async (caller: Socket): Promise<Socket | undefined> => {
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

  const join = async (caller: Socket): Promise<void> => {
    callers.add(caller);
    caller.on('error', () => caller.destroy()).on('end', () => caller.destroy());
    caller.on('close', () => callers.delete(caller));
    const server = await dial(caller);
    if (!server) return void caller.destroy();
    if (caller.destroyed) return void server.destroy();
    server.on('error', () => server.destroy()).on('close', () => caller.destroy());
    caller.on('close', () => server.destroy());
    caller.pipe(server).pipe(caller);
  };

  const entrance = createServer({ noDelay: true }, (caller) => void join(caller));
  await once(entrance.listen(0, LOOPBACK).unref(), 'listening');
  return {
    address: `${LOOPBACK}:${(entrance.address() as AddressInfo).port}`,
    serverName: destination.host,
    close(): void {
      entrance.close();
      for (const caller of callers) caller.destroy();
    },
  };
}
