/** What Docker, Temporal and a command's record cost without the rest of trialflow. */
import { Client, Connection } from '@temporalio/client';
import { DefaultLogger, NativeConnection, Runtime, Worker } from '@temporalio/worker';
import type Docker from 'dockerode';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { appendFileSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { join } from 'node:path';
import { PassThrough, type Duplex } from 'node:stream';
import pLimit from 'p-limit';
import { request } from 'undici';
import { STATE_DIR } from '../../activities/sandbox/container';
import { commandMark } from '../../activities/sandbox/marks';
import { Runner, RUNNER_ARGV } from '../../activities/sandbox/runner';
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

/** Runs one command in a container. */
type Shell = (turn: number) => Promise<unknown>;

async function attach(container: Docker.Container): Promise<Duplex> {
  const attached = { AttachStdin: true, AttachStdout: true };
  return (await container.exec({ Cmd: RUNNER_ARGV, ...attached })).start({ hijack: true, stdin: true });
}

/** It records nothing, and has no time limit. */
export const bareShell = (socket: Duplex): Promise<Shell> =>
  Promise.resolve((turn) => {
    socket.write(`bash -c 'echo ${turn}'\n`);
    return once(socket, 'data');
  });

/** What the guarantees for a turn take by themselves: the reply synced to disk, and the command through the runner. */
export const recordingShell =
  (docker: Docker, dir: string) =>
  async (socket: Duplex): Promise<Shell> => {
    const [stdout, stderr] = [new PassThrough(), new PassThrough()];
    docker.modem.demuxStream(socket, stdout, stderr);
    const runner = new Runner({ stdin: socket, stdout, stderr, close: () => socket.destroy() });
    const limits = { maxReplyBytes: 100, timeoutMs: 60_000 };
    await runner.start(STATE_DIR, true, limits.timeoutMs);
    await runner.request(['prepare'], limits);
    const journal = await open(join(dir, randomUUID()), 'a');
    socket.on('close', () => void journal.close());
    return async (turn) => {
      appendFileSync(journal.fd, `${turn}\n`);
      await journal.datasync();
      const id = String(turn);
      const fields = ['run', id, commandMark(STATE_DIR, id), '6000', '/', `echo ${id}`];
      const { body } = await runner.request(fields, limits);
      if (String(body) !== `${id}\n`) throw new Error('The runner did not run its command');
    };
  };

/** The same with a shell attached to each, which runs a command after each call of the policy. There is no workflow, snapshot or verifier. */
export function shellsAlone(
  { deployment, policy }: Rig,
  image: string,
  { count, script }: { count: number; script: Script },
  shellOn: (socket: Duplex) => Promise<Shell>,
): Promise<number> {
  const play = async (container: Docker.Container): Promise<void> => {
    const url = `${policy.add(script)}/chat/completions`;
    const socket = await attach(container);
    const shell = await shellOn(socket);
    for (let turn = 0; turn < script.turns; turn++) {
      await (await request(url, { method: 'POST', body: '{}' })).body.json();
      await shell(turn);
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
