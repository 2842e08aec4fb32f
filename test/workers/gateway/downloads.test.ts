import { expect } from '@jest/globals';
import { once } from 'node:events';
import { readdirSync, readFileSync, readlinkSync, writeFileSync } from 'node:fs';
import { get, type IncomingMessage } from 'node:http';
import { join } from 'node:path';
import { buffer } from 'node:stream/consumers';
import { eventually } from '../../support/processes';
import { skipping } from '../../support/skip';
import { HELLO, useDeployment } from '../../support/trials';

const { trial, deployment } = useDeployment({ sandbox: 'local' });

skipping(process.platform === 'linux' ? undefined : 'it reads /proc').test(
  'twenty stalled readers of a 27 MB patch do not hold it in memory, and leave no file open',
  async () => {
    const { id } = await trial([HELLO]);
    const patch = Buffer.alloc(27e6, '+line\n');
    writeFileSync(join(deployment.trialsDir, id, 'final.patch'), patch);
    const proc = `/proc/${deployment.gateway.child.pid}`;
    const megabytes = () => Number(/VmRSS:\s*(\d+)/.exec(readFileSync(`${proc}/status`, 'utf8'))[1]) / 1000;
    const isPatch = (fd: string) => {
      try {
        return readlinkSync(`${proc}/fd/${fd}`).endsWith('final.patch');
      } catch {
        return false;
      }
    };
    const open = async () =>
      (await once(get(`${deployment.url}/v1/trials/${id}/patch`), 'response'))[0] as IncomingMessage;

    const before = megabytes();
    const stalled = await Promise.all(Array.from({ length: 20 }, open));
    try {
      // By the end of this one, the others have had all that their sockets take.
      expect((await buffer(await open())).equals(patch)).toBe(true);
      // Twenty copies are 540 MB.
      expect(megabytes() - before).toBeLessThan(150);
    } finally {
      for (const reader of stalled) reader.destroy();
    }
    await eventually('the patch to be closed', () => !readdirSync(`${proc}/fd`).some(isPatch));
  },
);
