import { join } from 'node:path';
import { InputError } from '../../core/errors';
import type { KubernetesSettings } from '../../core/pool';
import { DockerProvider, type DockerOptions } from './docker/provider';
import { KubernetesProvider } from './kubernetes/provider';
import { LocalProvider } from './local/provider';
import { canonicalSandbox } from './names';
import { apptainer } from './overlay/apptainer';
import { bubblewrap } from './overlay/bubblewrap';
import { OverlayProvider } from './rootfs/provider';
import type { SandboxProvider } from './sandbox';
import { SwerexProvider } from './swerex/provider';

export interface ProviderOptions {
  hostId: string;
  dataDir: string;
  pidsLimit: number;
  /** Prebuilt images, for the back ends that have no engine. */
  imagesDir?: string | undefined;
  kubernetes?: KubernetesSettings | undefined;
  /** Hears once of each limit that a task asked for and this machine cannot enforce. */
  warn?: (message: string) => void;
}

const forDocker = ({ hostId, dataDir, pidsLimit }: ProviderOptions): DockerOptions => ({
  hostId,
  pidsLimit,
  imageLedger: join(dataDir, 'images'),
  watchedDir: join(dataDir, 'watched'),
});

const PROVIDERS = new Map<string, (options: ProviderOptions) => SandboxProvider>([
  ['docker', (options) => new DockerProvider(forDocker(options))],
  ['bubblewrap', (options) => new OverlayProvider(bubblewrap, options)],
  ['apptainer', (options) => new OverlayProvider(apptainer, options)],
  ['swerex', (options) => new SwerexProvider(forDocker(options))],
  ['kubernetes', (options) => new KubernetesProvider(options)],
  ['local', ({ dataDir }) => new LocalProvider(join(dataDir, 'local'))],
]);

export const sandboxNames = (): string[] => [...PROVIDERS.keys()];

export function createProvider(name: string, options: ProviderOptions): SandboxProvider {
  const create = PROVIDERS.get(canonicalSandbox(name));
  if (!create)
    throw new InputError(`Unknown sandbox "${name}". The sandboxes are: ${sandboxNames().join(', ')}.`);
  return create(options);
}
