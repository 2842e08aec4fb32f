import { afterAll, afterEach } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { realpathSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { isRootless } from '../../../activities/sandbox/overlay/launcher';
import { cgroupParents, ulimitCountsPids } from '../../../activities/sandbox/overlay/limits';
import { createProvider, sandboxNames } from '../../../activities/sandbox/providers';
import { loadTask } from '../../../activities/task/task';
import { findProgram } from '../../../system/programs';
import { BASE_IMAGE } from '../../support/base-image';
import { REGISTRY } from '../../support/kubernetes';
import { isInSet } from '../../support/sandboxes';
import { needsSandbox, skipping } from '../../support/skip';
import { makeTask, tempDir, type Files } from '../../support/tasks';

export const PIDS_LIMIT = 128;
export const unique = () => randomUUID().slice(0, 8);

/** Polls until `check` is truthy. */
export async function until(check: () => unknown) {
  const giveUpAt = Date.now() + 60_000;
  while (!(await check())) {
    if (Date.now() > giveUpAt) throw new Error(`Still false: ${check}`);
    await sleep(25);
  }
}

/** Runs a command under a new id. */
export const run = (sandbox, script, options = {}) =>
  sandbox.run({ id: unique(), script, timeoutMs: 60_000, ...options });

export const outputOf = async (sandbox, script, options = {}) => (await run(sandbox, script, options)).output;

/** Shell source that blocks until a file exists. */
export const awaitFile = (name) => `until [[ -e ${name} ]]; do sleep 0.02; done`;

export const untilFile = (sandbox, name) =>
  until(() => sandbox.readFile(`${sandbox.paths.workdir}/${name}`, 1));

/** Undoes what each test does to the variables. */
export function restoringEnv() {
  const environment = { ...process.env };
  afterEach(() => void (process.env = { ...environment }));
}

/** Leaves on PATH only what a sandbox needs. */
export function offerOnly() {
  const dir = tempDir();
  for (const name of 'bash bwrap chmod mkdir mkfifo mount rm rmdir tar unshare'.split(' '))
    symlinkSync(realpathSync(findProgram(name)), join(dir, name));
  process.env.PATH = dir;
  return dir;
}

/** A host of its own, whose sandboxes and images are removed after the enclosing `describe`. */
export function useHost(kind: string, imagesDir = process.env.TRIALFLOW_IMAGES_DIR) {
  const hostId = `test${unique()}`;
  const providers = [];
  let dataDir, first;
  const host = {
    hostId,
    get dataDir() {
      return (dataDir ??= tempDir());
    },
    /** What a restarted worker has: the same sandboxes, and no connections. */
    newProvider(more = {}) {
      const kubernetes = { registry: REGISTRY, ...more };
      providers.push(
        createProvider(kind, { hostId, dataDir: host.dataDir, pidsLimit: PIDS_LIMIT, imagesDir, kubernetes }),
      );
      return providers.at(-1);
    },
    get provider() {
      return (first ??= host.newProvider());
    },
    /** The task names the base image unless `files` say otherwise, which saves a build. */
    spec: (files: Files = {}, overrides = {}) => ({
      trialId: unique(),
      role: 'main',
      task: loadTask(makeTask({ 'environment/Dockerfile': null, 'task.toml': taskToml(), ...files })),
      env: {},
      expiresAt: Date.now() + 600_000,
      ...overrides,
    }),
    create: (spec = host.spec()) => host.provider.create(spec, new AbortController().signal),
  };
  const taskToml = () => (kind === 'local' ? '' : imageToml());
  afterAll(async () => {
    await Promise.all((await host.provider.list()).map((ref) => host.provider.destroy(ref)));
    await host.provider.prune(Infinity);
    for (const provider of providers) provider.close();
  });
  return host;
}

/** A task.toml for the base image, with more lines for its [environment]. */
export const imageToml = (more = '') =>
  `[environment]\ndocker_image = "${BASE_IMAGE}"\nworkdir = "/app"\n${more}`;

/** The contract: `body` must hold for every kind of sandbox. */
export function describeEachSandbox(
  title: string,
  body: (host, kind: string) => void,
  kinds = sandboxNames(),
) {
  for (const kind of kinds.filter(isInSet))
    needsSandbox(kind).describe(`${kind}: ${title}`, () => body(useHost(kind), kind));
}

/** The kinds that have a root filesystem and processes of their own. */
export const ISOLATING = sandboxNames().filter((kind) => kind !== 'local');

export const hasEngine = (kind: string) => ['docker', 'swerex'].includes(kind);

export const isOverlay = (kind: string) => ['bubblewrap', 'apptainer'].includes(kind);

export const needsUsers = (kind: string) =>
  skipping(!isOverlay(kind) || !isRootless() ? undefined : `${kind} has other users only as root`);

export function needsLimit(kind: string, controller: 'pids' | 'memory') {
  const isLimited =
    !isOverlay(kind) || cgroupParents()[controller] || (controller === 'pids' && ulimitCountsPids());
  return skipping(isLimited ? undefined : `this user may make no ${controller} cgroup`);
}
