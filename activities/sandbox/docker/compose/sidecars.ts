import type Docker from 'dockerode';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';
import { MAIN_SERVICE } from '../../../task/config';
import { readText, writeOnce } from '../../../../system/files';
import { SandboxLostError, type Sidecars } from '../../sandbox';
import { nullOn } from '../engine';
import { having } from '../labels';

export const SERVICE_LABEL = 'com.docker.compose.service';

/** Whoever stops a container sends it a signal through the engine. One that exits by itself may be the policy's doing. */
async function wasStopped(docker: Docker, id: string, since: number): Promise<boolean> {
  const filters = { container: [id], event: ['kill' as const] };
  if ((await text(await docker.getEvents({ since, until: Date.now() / 1000, filters }))).trim() !== '')
    return true;
  // A busy engine soon forgets its events, and then only the exit code tells of SIGKILL or SIGTERM.
  const state = (await docker.getContainer(id).inspect().catch(nullOn(404)))?.State;
  return !state || ([137, 143].includes(state.ExitCode) && !state.OOMKilled);
}

/** The other containers of a project that was made with `count` in all. `dir` is its folder on the host. */
export function composeSidecars(
  docker: Docker,
  dir: string,
  labels: Record<string, string>,
  count: number,
): Sidecars {
  const containerOf = async (service: string): Promise<Docker.Container> => {
    const [found] = await docker.listContainers({
      all: true,
      filters: having({ ...labels, [SERVICE_LABEL]: service }),
    });
    if (!found) throw new SandboxLostError(`the container of its service "${service}" was removed`);
    return docker.getContainer(found.Id);
  };

  return {
    async run(service, { id, script, user, timeoutMs, signal }) {
      // The engine starts an exec at most once, so a retry that knows its id cannot repeat the command.
      const record = join(dir, `exec-${id}`);
      if (readText(record) === null) {
        const options = { Cmd: ['sh', '-c', script.toString()], User: user };
        const made = await (await containerOf(service)).exec(options).catch(nullOn(409));
        if (!made) return null;
        writeOnce(record, made.id);
      }
      const exec = docker.getExec(readText(record) ?? '');
      for (
        const giveUpAt = Date.now() + timeoutMs;
        Date.now() < giveUpAt;
        await sleep(50, undefined, { signal })
      ) {
        const state = await exec.inspect().catch(nullOn(404));
        if (state?.Running) continue;
        if (state?.ExitCode !== null) return state?.ExitCode ?? null;
        // The engine answers 400 if the image has no sh. The exit code then says so.
        await exec.start({ Detach: true }).then((stream) => stream.destroy(), nullOn(400, 409));
      }
      return null;
    },

    async download(service, path) {
      const archive = await (await containerOf(service)).getArchive({ path }).catch(nullOn(404));
      return archive && Readable.from(archive);
    },

    async stopMain() {
      await (await containerOf(MAIN_SERVICE)).stop({ t: 0 }).catch(nullOn(304));
    },

    async assertIntact() {
      const containers = await docker.listContainers({ all: true, filters: having(labels) });
      if (containers.length < count) throw new SandboxLostError('one of its sidecars was removed');
      for (const { Id, State, Created, Labels } of containers) {
        const service = Labels[SERVICE_LABEL];
        if (State === 'running' || service === MAIN_SERVICE) continue;
        if (await wasStopped(docker, Id, Created))
          throw new SandboxLostError(`its service "${service ?? ''}" was stopped from outside`);
      }
    },
  };
}
