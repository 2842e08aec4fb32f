import { randomUUID } from 'node:crypto';
import { cp, realpath } from 'node:fs/promises';
import { join } from 'node:path';
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import { memoryKill } from '../../../system/cgroups';
import { listDir, readText } from '../../../system/files';
import { descendantsOf, isFirstOfNamespace } from '../../../system/processes';
import { runProgram } from '../../../system/programs';
import { assertNoForkStorm, containerPaths, endedFromInside, isRoot, outOfMemory } from '../container';
import { removeFolder } from '../folders';
import { RunnerSandbox, type Backend } from '../runner-sandbox';
import { SandboxBrokenError, SandboxLostError } from '../sandbox';
import { sh } from '../shell';
import { CONTROL_DIR, type Instance } from './instance';
import { pipeChannel } from './pipes';

/** Drives one running sandbox. Throws SandboxLostError if there is none in the folder. */
export function overlayBackend(instance: Instance): Backend {
  const { dir, control, ready, started } = instance;
  const gone = (mayBeOwnDoing = false): Error =>
    new SandboxLostError(`the sandbox in ${dir} was stopped or removed`, { mayBeOwnDoing });
  if (!ready || !started) throw gone();
  const { cgroups, supervisor } = started;

  const countTasks = (): number =>
    cgroups.pids === undefined
      ? descendantsOf(supervisor).reduce((sum, { pid }) => sum + listDir(`/proc/${pid}/task`).length, 0)
      : Number(readText(join(cgroups.pids, 'pids.current')));

  const diagnose = async (): Promise<void> => {
    const assertKnown = (): void => {
      // The folder may be a new sandbox's by now.
      if (JSON.stringify(instance.ready) !== JSON.stringify(ready)) throw gone();
    };
    assertKnown();
    if (instance.isRunning) return assertNoForkStorm(countTasks(), ready.pidsLimit);
    const code = await instance.exitCode();
    assertKnown();
    const kill = memoryKill(cgroups.memory);
    throw endedFromInside(code) ?? (kill === 'own' ? outOfMemory() : gone(kill === 'host'));
  };

  const backend: Backend = {
    paths: containerPaths(ready.workdir),
    admin: isRoot(ready.user) ? undefined : '0',
    ownCgroup: cgroups.memory !== undefined,
    outside: {
      disks: [dir],
      pid: ready.processes.find(isFirstOfNamespace)?.pid,
      memoryCgroup: cgroups.memory,
    },
    diagnose,

    async connect(user) {
      // A keeper that cannot fork gives up in the end.
      await diagnose();
      return pipeChannel(control, user ?? (ready.user || '0'));
    },

    /** The sandbox does the copying: on the host, a link that a command had planted would lead out of it. */
    async upload(hostDir, path) {
      const id = randomUUID();
      const copier = new RunnerSandbox(backend);
      try {
        await diagnose();
        await cp(await realpath(hostDir), join(control, id), { recursive: true, verbatimSymlinks: true });
        const { returncode, output } = await copier.run({
          id,
          script: sh`shopt -s dotglob nullglob; set -- ${CONTROL_DIR}/${id}/*
            mkdir -p -- ${path} && { (($# == 0)) || cp -RPp --remove-destination -- "$@" ${path}/; }`,
          cwd: '/',
          user: backend.admin,
          env: { BASH_ENV: '' },
          timeoutMs: HOUSEKEEPING_MS.bulk,
        });
        if (returncode !== 0)
          throw new SandboxBrokenError(`cannot copy files to ${path}: ${output.trim()}`, false);
      } finally {
        copier.disconnect();
        await removeFolder(join(control, id));
      }
    },

    async diskUsage() {
      // du fails over a file that vanishes under it, and still gives the total.
      const script = sh`du -sk -- ${join(instance.overlay, 'upper')} || :`;
      const kilobytes = parseInt(await runProgram(['bash', '-p', '-c', script]));
      return Number.isNaN(kilobytes) ? undefined : 1024 * kilobytes;
    },
  };
  return backend;
}
