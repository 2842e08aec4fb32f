import type Docker from 'dockerode';
import { posix } from 'node:path';
import { PassThrough } from 'node:stream';
import { text } from 'node:stream/consumers';
import { z } from 'zod';
import { messageOf } from '../../../core/errors';
import { cgroupOf } from '../../../system/cgroups';
import {
  assertNoForkStorm,
  containerPaths,
  endedFromInside,
  isRoot,
  outOfMemory,
  STATE_DIR,
} from '../container';
import { RUNNER_ARGV, RunnerGoneError, type Channel } from '../runner';
import type { Backend } from '../runner-sandbox';
import { SandboxLostError, type SandboxBrokenError } from '../sandbox';
import { archive } from './build-context';
import { composeSidecars } from './compose/sidecars';
import { nullOn, statusOf } from './engine';
import { Gates } from './gate/gate';
import { LABEL } from './labels';
import { setNetwork } from './network';
import type { Pulse } from './pulse';

const MAX_UNREAD_BYTES = 16 * 2 ** 20;

const eventSchema = z.object({
  Action: z.string(),
  time: z.number(),
  Actor: z.object({ Attributes: z.record(z.string(), z.string()) }),
});

/** For `.catch`: the engine answered, so it is the container that would not have it. */
function refused(error: unknown): never {
  throw statusOf(error) === undefined ? error : new RunnerGoneError(messageOf(error));
}

/** Reads the end of a container from the engine's events. */
export async function whyEnded(
  docker: Docker,
  life: { id: string; name: string; since: number; hasMemoryLimit: boolean; hasEntrypoint: boolean },
): Promise<SandboxLostError | SandboxBrokenError> {
  const filters = { container: [life.id], event: ['oom' as const, 'kill' as const, 'die' as const] };
  const lines = await text(
    await docker.getEvents({ since: Math.floor(life.since / 1000), until: Date.now() / 1000, filters }),
  );
  const events = lines
    .split('\n')
    .filter(Boolean)
    .map((line) => eventSchema.parse(JSON.parse(line)));
  const death = events.find(({ Action }) => Action === 'die');
  const lost = new SandboxLostError(`container ${life.name} was stopped or removed`);
  // Whoever stops or removes a container sends it a signal through the engine.
  if (events.some(({ Action }) => Action === 'kill')) return lost;
  if (events.some(({ Action, time }) => Action === 'oom' && time > (death?.time ?? Date.now() / 1000) - 5))
    return life.hasMemoryLimit
      ? outOfMemory()
      : new SandboxLostError('the host ran out of memory', { mayBeOwnDoing: true });
  // An ENTRYPOINT passes on the fate of a child, which a command can kill.
  return (death && endedFromInside(Number(death.Actor.Attributes.exitCode), life.hasEntrypoint)) ?? lost;
}

/** Drives the container of the sandbox with these labels and this folder on the host. Throws SandboxLostError if there is none of that name. */
export async function containerBackend(
  docker: Docker,
  name: string,
  labels: Record<string, string>,
  dir: string,
  host: { pulse: Pulse; storage: string | undefined },
): Promise<Backend> {
  const found = await docker.getContainer(name).inspect().catch(nullOn(404));
  if (!found) throw new SandboxLostError(`container ${name} no longer exists`);
  const container = docker.getContainer(found.Id);
  const containers = found.Config.Labels[LABEL.containers];
  const gateCount = found.Config.Labels[LABEL.gates];
  const gates = gateCount === undefined ? undefined : new Gates(docker, labels, Number(gateCount));

  // The number is of no use where the engine is on another machine.
  const cgroup = cgroupOf(found.State.Pid, 'memory');
  const pid = cgroup?.includes(found.Id) ? found.State.Pid : undefined;

  const life = {
    id: found.Id,
    name,
    since: Date.parse(found.Created),
    hasMemoryLimit: !!found.HostConfig.Memory,
    hasEntrypoint: [found.Config.Entrypoint ?? []].flat().some(Boolean),
  };

  return {
    paths: containerPaths(found.Config.WorkingDir),
    // The same runner serves the agent and trialflow when the image's user is root.
    admin: isRoot(found.Config.User) ? undefined : '0',
    defaultUser: found.Config.User || undefined,
    ownCgroup: true,
    outside: {
      disks: [host.storage ?? [], pid === undefined ? [] : `/proc/${pid}/root`].flat(),
      pid,
      memoryCgroup: pid === undefined ? undefined : cgroup,
      engine: () => host.pulse.of(found.Id),
    },
    sidecars: containers === undefined ? undefined : composeSidecars(docker, dir, labels, Number(containers)),
    setNetwork: (network) => gates?.set(network) ?? setNetwork(docker, labels, network === true),
    assertServed: async () => gates?.assertIntact(),

    async connect(user): Promise<Channel> {
      const exec = await container
        .exec({
          Cmd: RUNNER_ARGV,
          WorkingDir: '/',
          AttachStdin: true,
          AttachStdout: true,
          AttachStderr: true,
          ...(user !== undefined && { User: user }),
        })
        .catch(refused);
      const socket = await exec.start({ hijack: true, stdin: true }).catch(refused);
      const [stdout, stderr] = [new PassThrough(), new PassThrough()];
      docker.modem.demuxStream(socket, stdout, stderr);
      // `demuxStream` has no back-pressure, and a shell's output may go to a pager.
      socket.on('data', () => stdout.writableLength > MAX_UNREAD_BYTES && socket.pause());
      stdout.on('drain', () => socket.resume());
      socket.on('end', () => stdout.end()).on('close', () => stdout.end());
      return { stdin: socket, stdout, stderr, close: () => socket.destroy() };
    },

    async diagnose(): Promise<void> {
      const state = (await container.inspect().catch(nullOn(404)))?.State;
      if (!state?.Running) throw await whyEnded(docker, life);
      const stats = await container.stats({ stream: false, 'one-shot': true }).catch(nullOn(404, 409));
      const { current = 0, limit = Infinity } = stats?.pids_stats ?? {};
      assertNoForkStorm(current, limit);
    },

    async upload(hostDir, path): Promise<void> {
      const isNew = posix.dirname(path) === STATE_DIR;
      // The engine skips an archive's ".", so an existing folder keeps its owner and mode.
      await container
        .putArchive(archive(hostDir, { prefix: isNew ? posix.basename(path) : '.' }), {
          path: isNew ? STATE_DIR : path,
        })
        .catch(refused);
    },

    async diskUsage(): Promise<number | undefined> {
      const sized = await container
        .inspect({ size: true } as Docker.ContainerInspectOptions)
        .catch(nullOn(404));
      return (sized as { SizeRw?: number } | null)?.SizeRw;
    },
  };
}
