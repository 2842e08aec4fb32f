import { expect, test } from '@jest/globals';
import { readdirSync } from 'node:fs';
import { isAlive } from '../../system/processes';
import { ensureTemporalBinary } from '../../temporal/binary';
import { freePort, spawnDevServer, stopDevServer } from '../../temporal/dev-server';
import { eventually } from '../support/processes';
import { tempDir } from '../support/tasks';

test('an embedded server that was never recorded does not start', async () => {
  const [dir, binary] = [tempDir(), await ensureTemporalBinary(() => undefined)];
  let server;
  const starting = spawnDevServer(binary, dir, await freePort(), await freePort(), async (spawned) => {
    server = spawned;
    throw new Error('The disk is full');
  });
  await expect(starting).rejects.toThrow('The disk is full');
  await eventually('it to end', () => !isAlive(server.process)).finally(() => stopDevServer(server));
  expect(readdirSync(dir)).toEqual(['server.log']);
});
