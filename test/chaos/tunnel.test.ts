import { expect, test } from '@jest/globals';
import { once } from 'node:events';
import { request } from 'node:http';
import { connect, createServer } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { freePort } from '../../temporal/dev-server';
import { openTunnel } from '../../temporal/tunnel';

const ENTER = {
  async proxy(address: string) {
    const [response, socket] = await once(
      request(`http://${address}`, { method: 'CONNECT', path: 'any:1' }).end(),
      'connect',
    );
    expect(response.statusCode).toBe(200);
    return socket;
  },
  relay: async (address: string) => connect(Number(address.split(':')[1]), '127.0.0.1'),
};

test.each(['proxy', 'relay'] as const)(
  'a connection made to a %s while the server is down gets through on its return, and ends with it',
  async (kind) => {
    const port = await freePort();
    const tunnel = await openTunnel(`127.0.0.1:${port}`, kind);
    const server = createServer((socket) => socket.once('data', (data) => socket.end(`got ${data}`)));
    try {
      const answer = ENTER[kind](tunnel.address).then((socket) => {
        socket.write('poll');
        return socket.toArray();
      });
      await sleep(300);
      server.listen(port, '127.0.0.1');
      expect((await answer).join('')).toBe('got poll');
    } finally {
      tunnel.close();
      server.close();
    }
  },
);
