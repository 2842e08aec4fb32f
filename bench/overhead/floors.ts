/** What Docker and Temporal cost with none of trialflow's code, and none of its guarantees. */
import { Client, Connection } from '@temporalio/client';
import { DefaultLogger, NativeConnection, Runtime, Worker } from '@temporalio/worker';
import type Docker from 'dockerode';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import pLimit from 'p-limit';
import { request } from 'undici';
import { LOOPBACK, stopDevServer } from '../../temporal/dev-server';
import { startTemporal } from '../support/temporal';
import { processMs } from './cpu';
import { figure, inTempDir, noted, type Measure } from './measure';
import type { Script } from './policy';
import { timed, type Rig } from './rig';

async function withContainer(
  docker: Docker,
  Image: string,
  use: (container: Docker.Container) => Promise<void>,
): Promise<void> {
  const container = await docker.createContainer({ Image, Cmd: ['sleep', '600'] });
  await container
    .start()
    .then(() => use(container))
    .finally(() => container.remove({ force: true }));
}

/** The seconds to make, start and remove a container for each trial. */
export const containersAlone = ({ deployment }: Rig, image: string, count: number): Promise<number> =>
  timed(() =>
    Promise.all(
      Array.from({ length: count }, () => withContainer(deployment.docker, image, () => Promise.resolve())),
    ),
  );

/** The same with a shell attached to each, which starts a bash after each call of the policy. It records and verifies nothing. */
export function shellsAlone(
  { deployment, policy }: Rig,
  image: string,
  count: number,
  script: Script,
): Promise<number> {
  const play = async (container: Docker.Container): Promise<void> => {
    const url = `${policy.add(script)}/chat/completions`;
    const shell = await container.exec({ Cmd: ['bash'], AttachStdin: true, AttachStdout: true });
    const socket = await shell.start({ hijack: true, stdin: true });
    for (let turn = 0; turn < script.turns; turn++) {
      await (await request(url, { method: 'POST', body: '{}' })).body.json();
      socket.write(`bash -c 'echo ${turn}'\n`);
      await once(socket, 'data');
    }
    socket.destroy();
  };
  return timed(() =>
    Promise.all(Array.from({ length: count }, () => withContainer(deployment.docker, image, play))),
  );
}

const WORKFLOWS = 96;

/** A trial is seven activities. Three would be the fewest that keep its wait, its work and its cleanup apart. */
export const emptyWorkflows: Measure = () =>
  inTempDir(async (dir) => {
    Runtime.install({ logger: new DefaultLogger('ERROR') });
    const server = await startTemporal(dir);
    const address = `${LOOPBACK}:${server.port}`;
    const [connection, native] = await Promise.all([
      Connection.connect({ address }),
      NativeConnection.connect({ address }),
    ]);
    const { workflow } = new Client({ connection });
    const usedMs = (): number => processMs(process.pid) + processMs(server.process.pid);
    const msFor = async (activities: number): Promise<string> => {
      const [few, before] = [pLimit(8), usedMs()];
      const run = (): Promise<unknown> =>
        workflow.execute('empty', { workflowId: randomUUID(), taskQueue: 'workflows', args: [activities] });
      await Promise.all(Array.from({ length: WORKFLOWS }, () => few(run)));
      return figure((usedMs() - before) / WORKFLOWS, 2);
    };
    try {
      const [workflows, host] = await Promise.all([
        Worker.create({
          connection: native,
          taskQueue: 'workflows',
          workflowsPath: require.resolve('./empty-workflow'),
        }),
        Worker.create({
          connection: native,
          taskQueue: 'host',
          activities: { nothing: () => Promise.resolve() },
        }),
      ]);
      const [, seven, three] = await workflows.runUntil(
        host.runUntil(async () => [await msFor(3), await msFor(7), await msFor(3)]),
      );
      return [
        noted(
          'CPU time of a worker and Temporal for a workflow of 7 and of 3 empty activities',
          `${seven} and ${three} ms`,
        ),
      ];
    } finally {
      await Promise.all([connection.close(), native.close()]);
      await stopDevServer(server);
    }
  });
