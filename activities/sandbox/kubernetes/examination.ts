/** What `trialflow doctor` tries on a cluster. */
import { randomUUID } from 'node:crypto';
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { InputError, messageOf } from '../../../core/errors';
import { variable } from '../../../system/variable';
import { loadTask } from '../../task/task';
import type { Sandbox, Wait } from '../sandbox';
import { reachedFrom } from './network';
import { KubernetesProvider, type KubernetesOptions } from './provider';

const PATIENCE_MS = 120_000;

const probeImage = (): string => variable('TRIALFLOW_PROBE_IMAGE') ?? 'debian:bookworm-slim';

/** Each of `checks` describes what it found, or throws an InputError. `close` removes what they made. */
export class Examination {
  private readonly dir = mkdtempSync(join(tmpdir(), 'trialflow-doctor-'));
  private readonly provider: KubernetesProvider;
  /** What answers a pod that has a network. */
  private reached: string[] | undefined;

  readonly checks = {
    quota: () => this.quota(),
    pod: () => this.pod(),
    'no network': () => this.noNetwork(),
    registry: () => this.registry(),
  };

  /** It is a host of its own, or a worker would reap its pods. */
  constructor({ hostId, kubernetes }: KubernetesOptions) {
    this.provider = new KubernetesProvider({ hostId: `${hostId}-doctor`, dataDir: this.dir, kubernetes });
  }

  async close(): Promise<void> {
    // An interrupted doctor leaves its pod.
    const left = await this.provider.list().catch(() => []);
    await Promise.allSettled(left.map((ref) => this.provider.destroy(ref)));
    await this.provider.prune(Infinity).catch(() => undefined);
    this.provider.close();
    rmSync(this.dir, { recursive: true, force: true });
  }

  private async quota(): Promise<string> {
    const cluster = await this.provider.cluster();
    const { items } = await cluster
      .core((api) => api.listNamespacedResourceQuota({ namespace: cluster.namespace }))
      .catch(asProblem);
    const lines = items.flatMap(({ status }) =>
      Object.entries(status?.hard ?? {}).map(
        ([name, hard]) => `${name} ${status?.used?.[name] ?? 0} of ${hard}`,
      ),
    );
    return lines.join(', ') || 'none';
  }

  private async pod(): Promise<string> {
    const startedAt = Date.now();
    return this.inSandbox(probeImage(), 'public', async (sandbox, signal) => {
      const seconds = ((Date.now() - startedAt) / 1000).toFixed(1);
      this.reached = await reachedFrom(sandbox, signal);
      const killsAll = String(await sandbox.readFile('/sys/fs/cgroup/memory.oom.group', 1)) === '1';
      const warning =
        '. Here a memory kill ends the whole sandbox, unless the kubelet has singleProcessOOMKill';
      return `${probeImage()} ran a command after ${seconds} s${killsAll ? warning : ''}`;
    }).catch((error: unknown) => {
      throw new InputError(`${messageOf(error)} TRIALFLOW_PROBE_IMAGE names the image to try.`);
    });
  }

  private async noNetwork(): Promise<string> {
    const { reached } = this;
    if (!reached) throw new InputError('Not tried, since no pod starts.');
    if (reached.length === 0)
      throw new InputError(
        'Not proven: even a pod with a network reaches neither the API server nor a name server. Let it reach one of them.',
      );
    return this.inSandbox(probeImage(), 'no-network', async (sandbox) => {
      const routes =
        String(await sandbox.readFile('/proc/net/route', 10_000))
          .trim()
          .split('\n').length - 1;
      const how = routes > 0 ? 'its traffic is denied' : 'its interfaces are down';
      return `enforced: a pod reaches ${reached.join(' and ')}, and one without a network does not, as ${how}`;
    });
  }

  private async registry(): Promise<string> {
    const { registry } = this.provider.settings;
    if (registry === undefined)
      return 'none: only tasks with a docker_image run. Set --image-registry for the rest';
    if (!this.reached) throw new InputError('Not tried, since no pod starts.');
    const [context, image] = [mkdtempSync(join(this.dir, 'context-')), `${registry}/trialflow-task:doctor`];
    writeFileSync(join(context, 'Dockerfile'), `FROM ${probeImage()}\nLABEL trialflow.doctor=1\n`);
    await this.provider.builder(context, image, AbortSignal.timeout(PATIENCE_MS)).catch(asProblem);
    return this.inSandbox(image, 'public', () =>
      Promise.resolve(`built and pushed ${image}, and a node ran it`),
    );
  }

  private async inSandbox(
    image: string,
    network: string,
    use: (sandbox: Sandbox, signal: AbortSignal) => Promise<string>,
  ): Promise<string> {
    const dir = mkdtempSync(join(this.dir, 'task-'));
    mkdirSync(join(dir, 'tests'));
    const limits = 'cpus = 0.5\nmemory_mb = 128';
    const toml = `[environment]\ndocker_image = ${JSON.stringify(image)}\nnetwork_mode = "${network}"\n${limits}\n`;
    for (const [name, text] of Object.entries({
      'task.toml': toml,
      'instruction.md': '-',
      'tests/test.sh': ':',
    }))
      writeFileSync(join(dir, name), text);

    const [ref, signal] = [
      { trialId: `doctor-${randomUUID()}`, role: 'main' },
      AbortSignal.timeout(PATIENCE_MS),
    ];
    let waitedFor = 'it is still being created';
    const onWait = (wait?: Wait): void => void (waitedFor = wait?.why ?? waitedFor);
    try {
      const spec = { ...ref, task: loadTask(dir), env: {}, expiresAt: Date.now() + 2 * PATIENCE_MS, onWait };
      return await use(await this.provider.create(spec, signal), signal);
    } catch (error) {
      return asProblem(signal.aborted ? `No pod ran within ${PATIENCE_MS / 1000} s: ${waitedFor}.` : error);
    } finally {
      await this.provider.destroy(ref).catch(asProblem);
    }
  }
}

function asProblem(error: unknown): never {
  throw new InputError(messageOf(error));
}
