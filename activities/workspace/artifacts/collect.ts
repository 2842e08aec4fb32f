/** Takes a task's artifacts out of the agent's sandbox and into the store. */
import { posix } from 'node:path';
import { Readable } from 'node:stream';
import { z } from 'zod';
import { HOUSEKEEPING_MS } from '../../../core/deadlines';
import type { Store } from '../../../store/store';
import { housekeep } from '../../sandbox/housekeeping/housekeep';
import { enterNetwork } from '../../sandbox/housekeeping/network';
import { SandboxBrokenError, type Sandbox } from '../../sandbox/sandbox';
import { quote, sh } from '../../sandbox/shell';
import type { Attempt } from '../../state/attempt';
import { MAIN_SERVICE, type Artifact, type CollectHook } from '../../task/config';
import type { Task } from '../../task/task';
import { BadArchive, cleanArchive, MAX_ARTIFACT_BYTES, TooLarge } from './archive';

export const manifestSchema = z.object({
  version: z.literal(1),
  hooks: z.array(z.object({ service: z.string(), command: z.string(), returncode: z.int().nullable() })),
  artifacts: z.array(
    z.object({
      source: z.string(),
      service: z.string(),
      destination: z.string().optional(),
      /** Its archive in the store. Absent if there was nothing at `source`, or there is an `error`. */
      file: z.string().optional(),
      type: z.enum(['file', 'directory']).optional(),
      error: z.string().optional(),
    }),
  ),
});
export type Manifest = z.output<typeof manifestSchema>;

/** The name of an archive's top entry. */
export const rootOf = (source: string): string => posix.basename(posix.resolve('/', source)) || 'root';

export const hasArtifacts = ({ artifacts, verifier }: Task): boolean =>
  artifacts.length > 0 || verifier.collect.length > 0 || verifier.environment !== undefined;

export interface Collection {
  store: Store;
  context: Attempt;
  task: Task;
  /** Opens the agent's sandbox. It is not called once everything has been collected, when that may be gone. */
  open: () => Promise<Sandbox>;
  /** Of that sandbox. */
  role: string;
  /** In the trial's store. */
  folder: string;
  /** Whether the agent's processes are ended before the sidecars are asked, so that they cannot tamper with the answers. */
  stopsMain: boolean;
}

class Collector {
  constructor(private readonly job: Collection) {}

  async run(): Promise<Manifest> {
    const { task, context, store, folder, stopsMain } = this.job;
    const main = await this.once('main', async (sandbox) => {
      await enterNetwork(sandbox, context, task.environment);
      await sandbox.assertIntact();
      return this.gather(sandbox, true);
    });
    const others = await this.once('sidecars', async (sandbox) => {
      if (stopsMain) await sandbox.sidecars?.stopMain();
      return this.gather(sandbox, false);
    });
    const manifest = {
      ...main,
      hooks: [...main.hooks, ...others.hooks],
      artifacts: [...main.artifacts, ...others.artifacts],
    };
    await store.put(context.trialId, `${folder}/manifest.json`, JSON.stringify(manifest, null, 2));
    return manifest;
  }

  private once(part: string, work: (sandbox: Sandbox) => Promise<Manifest>): Promise<Manifest> {
    const { context, role, open } = this.job;
    return context.markers.collected(role, part)(manifestSchema, async () => {
      const made = await work(await open());
      context.assertCurrent();
      return made;
    });
  }

  /** Hooks first, then files: those of the agent's service, or those of all the others. */
  private async gather(sandbox: Sandbox, ofMain: boolean): Promise<Manifest> {
    const { artifacts, verifier } = this.job.task;
    const isDue = ({ service }: { service: string }): boolean => (service === MAIN_SERVICE) === ofMain;
    const manifest: Manifest = { version: 1, hooks: [], artifacts: [] };
    for (const [index, hook] of verifier.collect.entries())
      if (isDue(hook))
        manifest.hooks.push({
          service: hook.service,
          command: hook.command,
          returncode: await this.runHook(sandbox, hook, index),
        });

    const logs = `${sandbox.paths.logs}/artifacts`;
    const isNamed = artifacts.some(
      ({ source, service }) => service === MAIN_SERVICE && posix.resolve('/', source) === logs,
    );
    const all = isNamed ? artifacts : [{ source: logs, service: MAIN_SERVICE, exclude: [] }, ...artifacts];
    for (const [index, artifact] of all.entries())
      if (isDue(artifact)) manifest.artifacts.push(await this.save(sandbox, artifact, index));
    return manifest;
  }

  /** As in Harbor, a hook that fails stops nothing. */
  private async runHook(sandbox: Sandbox, hook: CollectHook, index: number): Promise<number | null> {
    const { commandId, signal } = this.job.context;
    const { command: script, service, user } = hook;
    const command = {
      id: commandId(`collect ${index}`),
      script,
      timeoutMs: 1000 * hook.timeout_sec,
      user,
      signal,
    };
    if (service !== MAIN_SERVICE) return (await sandbox.sidecars?.run(service, command)) ?? null;
    const { returncode, timedOut } = await sandbox.run(command);
    return timedOut ? null : returncode;
  }

  private async save(
    sandbox: Sandbox,
    artifact: Artifact,
    index: number,
  ): Promise<Manifest['artifacts'][number]> {
    const { store, context, folder } = this.job;
    const { source, service, destination, exclude } = artifact;
    try {
      const archive = await (service === MAIN_SERVICE
        ? this.pack(sandbox, artifact, index)
        : sandbox.sidecars?.download(service, source));
      const at = posix.resolve(service === MAIN_SERVICE ? sandbox.paths.workdir : '/', source);
      const clean = archive && (await cleanArchive(archive, { at, root: rootOf(source), exclude }));
      if (!clean) return { source, service, destination };
      const file = `${folder}/${index}.tar`;
      context.assertCurrent();
      await store.put(context.trialId, file, clean.bytes);
      return { source, service, destination, file, type: clean.type };
    } catch (error) {
      if (!(error instanceof BadArchive)) throw error;
      return { source, service, destination, error: error.message };
    }
  }

  private async pack(
    sandbox: Sandbox,
    { source, exclude }: Artifact,
    index: number,
  ): Promise<Readable | null> {
    const { context } = this.job;
    const path = posix.resolve(sandbox.paths.workdir, source);
    const out = `${sandbox.paths.state}/${context.commandId(`artifact ${index}`)}.tar`;
    // tar's own status is left out: a file that changes while it is read is still worth having.
    const script =
      sh`if [[ -d ${path} ]]; then tar -cf - -C ${path} ` +
      exclude.map((pattern) => `--exclude=${quote(pattern)} `).join('') +
      sh`.; elif [[ -f ${path} ]]; then tar -chf - -C ${posix.dirname(path)} -- ${posix.basename(path)}; fi | head -c ${MAX_ARTIFACT_BYTES + 1} >${out}`;
    const { timedOut } = await housekeep(sandbox, context, `artifact ${index}`, script, {
      limitMs: HOUSEKEEPING_MS.bulk,
    });
    if (timedOut) throw new SandboxBrokenError(`cannot pack the artifact ${source}: tar hung`, false);
    const bytes = await sandbox.readFile(out, MAX_ARTIFACT_BYTES + 1);
    if (!bytes?.length) return null;
    if (bytes.length > MAX_ARTIFACT_BYTES) throw new TooLarge();
    return Readable.from([bytes]);
  }
}

/** Safe to repeat: a hook runs once, and what has been collected is not taken again. */
export const collectArtifacts = (job: Collection): Promise<Manifest> => new Collector(job).run();
