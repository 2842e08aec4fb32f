import { expect, test } from '@jest/globals';
import { connect, createServer } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { freePort } from '../../temporal/dev-server';
import { openTunnel } from '../../temporal/tunnel';

test('a connection made while the server is down gets through on its return, and ends with it', async () => {
  const port = await freePort();
  const tunnel = await openTunnel(`127.0.0.1:${port}`);
  const server = createServer((socket) => socket.once('data', (data) => socket.end(`got ${data}`)));
  try {
    const caller = connect(Number(tunnel.address.split(':')[1]), '127.0.0.1');
    caller.write('poll');
    const answer = caller.toArray();
    await sleep(300);
    server.listen(port, '127.0.0.1');
    expect((await answer).join('')).toBe('got poll');
  } finally {
    tunnel.close();
    server.close();
  }
});
