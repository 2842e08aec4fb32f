import { join, resolve } from 'node:path';
import { InputError, messageOf, TrialError } from '../../../core/errors';
import { runProgram } from '../../../system/programs';
import { variable } from '../../../system/variable';
import { DockerProvider, type DockerOptions } from '../docker/provider';
import { RunnerGoneError } from '../runner';
import type { Backend } from '../runner-sandbox';
import { SwerexChannel } from './channel';
import { SwerexServer } from './server';

const MOUNT = '/.swerex';

const REMEDY =
  'Make one with "micromamba create -p DIR -c conda-forge python pip" and "DIR/bin/python -m pip install swe-rex".';

/** Docker's containers, whose commands go through SWE-ReX's server. */
export class SwerexProvider extends DockerProvider {
  override readonly features = ['own-root', 'network-switch', 'network-allowlist', 'gpus'] as const;
  /** A Python that needs nothing outside its folder, with swe-rex. Without one, each image must bring its own. */
  private readonly python: string | undefined;
  private version?: string;

  constructor(options: DockerOptions) {
    const given = variable('TRIALFLOW_SWEREX_DIR');
    const python = given && resolve(given);
    super({
      ...options,
      mounts: python ? [{ Type: 'bind', Source: python, Target: MOUNT, ReadOnly: true }] : [],
      adapt: (backend) => throughSwerex(backend, python ? `${MOUNT}/bin/python3` : 'python3'),
    });
    this.python = python;
  }

  override async check(): Promise<string> {
    const engine = await super.check();
    if (this.python === undefined)
      return `${engine}, for images that have swe-rex in their python3. For any image, set TRIALFLOW_SWEREX_DIR`;
    this.version ??= await versionIn(this.python);
    return `SWE-ReX ${this.version} from ${this.python}, on ${engine}`;
  }
}

async function versionIn(dir: string): Promise<string> {
  const script =
    'import sys, importlib.metadata as m; print(m.version("swe-rex"), sys.prefix == sys.base_prefix)';
  const said = await runProgram([join(dir, 'bin', 'python3'), '-I', '-c', script]).catch((error: unknown) => {
    const cause = messageOf(error).split('\n').at(-1);
    throw new InputError(`TRIALFLOW_SWEREX_DIR=${dir} is not a Python with swe-rex (${cause}). ${REMEDY}`);
  });
  const [version = '', standsAlone] = said.trim().split(' ');
  if (standsAlone === 'True') return version;
  throw new InputError(
    `TRIALFLOW_SWEREX_DIR=${dir} is a virtual environment, whose Python a container would lack. ${REMEDY}`,
  );
}

function throughSwerex(backend: Backend, python: string): Backend {
  return {
    ...backend,
    async connect(user) {
      const channel = await backend.connect(backend.admin);
      try {
        return await SwerexChannel.open(
          await SwerexServer.connect(channel, python),
          user ?? backend.defaultUser ?? '0',
        );
      } catch (error) {
        // The server runs in the sandbox, where a command can break it.
        throw error instanceof TrialError ? error : new RunnerGoneError(messageOf(error));
      }
    },
  };
}
