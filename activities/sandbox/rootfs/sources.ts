/** Where an image's files come from when there is no Docker engine. */
import { existsSync, realpathSync, statSync } from 'node:fs';
import { mkdir } from 'node:fs/promises';
import { join, resolve } from 'node:path';
import { z } from 'zod';
import { messageOf, TrialError } from '../../../core/errors';
import { findProgram, runProgram } from '../../../system/programs';
import { withTag } from '../container';
import { findApptainer } from '../overlay/apptainer';
import { imageAt, parseVariables, type Image } from '../overlay/image';
import { isRootless } from '../overlay/launcher';
import { pullError } from '../registry';
import { namesHostFault } from '../start-failure';
import { loginsFor } from './logins';

const SUFFIXES = ['', '.sif', '.tar', '.tar.gz', '.tar.xz', '.tar.zst'];
const IMAGE_NAME = /^\w[\w./:@-]*$/;

/** Prints the variables that a SIF's scripts set, of those whose names start with a digit in $0. */
const LIST_VARIABLES = `for file in /.singularity.d/env/[$0][01]-*.sh; do [[ ! -f $file ]] || . "$file" >&2; done
  for name in $(compgen -e); do [[ $name =~ ^(PWD|OLDPWD|SHLVL)$ ]] || printf '%s=%s\\0' "$name" "\${!name}"; done`;

export interface Source {
  name: string;
  /** A file or folder on this machine. Without one, the image is pulled. */
  path?: string;
  /** Changes when the image may have. */
  identity: string;
}

/** Harbor names the files of its Singularity cache in the same way. */
const fileNameOf = (name: string): string => withTag(name).replace(/[/:]/g, '_');

export function findSource(name: string, imagesDir: string | undefined, taskDir: string): Source {
  let path: string | undefined;
  if (name.endsWith('.sif')) {
    const places = [taskDir, imagesDir ?? taskDir].map((dir) => resolve(dir, name));
    path = places.find((place) => statSync(place, { throwIfNoEntry: false })?.isFile());
    if (path === undefined) throw new TrialError('task', `The image ${places[0]} does not exist.`);
  } else if (!IMAGE_NAME.test(name)) {
    throw new TrialError('task', `${JSON.stringify(name)} is not an image's name, nor a .sif file.`);
  } else if (imagesDir !== undefined) {
    path = SUFFIXES.map((suffix) => join(imagesDir, fileNameOf(name) + suffix)).find(existsSync);
  }
  if (path === undefined) return { name, identity: withTag(name) };
  path = realpathSync(path);
  const { ino, size, mtimeMs } = statSync(path);
  return { name, path, identity: JSON.stringify([path, ino, size, mtimeMs]) };
}

/** The programs that can pull an image or open an image archive, if this machine has any. */
export function imageTools(): string | undefined {
  if (findProgram('skopeo') && findProgram('umoci')) return 'skopeo and umoci';
  return findApptainer() && 'apptainer';
}

/** Unpacks a source into `root`. `scratch` is an empty folder on the same disk. */
export async function unpack(
  source: Source,
  root: string,
  scratch: string,
  signal: AbortSignal,
): Promise<Image> {
  const env = { ...process.env, TMPDIR: scratch, APPTAINER_TMPDIR: scratch, SINGULARITY_TMPDIR: scratch };
  const unpacker = new Unpacker(root, scratch, (...argv) => runProgram(argv, { signal, env }));
  const { name, path } = source;
  try {
    if (path !== undefined)
      return await (path.endsWith('.sif') ? unpacker.fromSif(path) : unpacker.fromArchive(path));
    Object.assign(env, await loginsFor(name, scratch, signal));
    return await unpacker.fromLayers(`docker://${withTag(name)}`);
  } catch (error) {
    signal.throwIfAborted();
    const verdict = messageOf(error);
    const remedy = ` Or put the image in --images-dir as ${fileNameOf(name)}: a folder, a .sif or a .tar.`;
    if (path === undefined) throw pullError(name, { verdict }, remedy);
    const message = `Cannot unpack ${path}: ${verdict}`;
    throw namesHostFault(verdict) ? new Error(message) : new TrialError('task', message);
  }
}

class Unpacker {
  constructor(
    private readonly root: string,
    private readonly scratch: string,
    private readonly run: (...argv: string[]) => Promise<string>,
  ) {}

  /** What `docker save` writes, an OCI archive, or plainly a root filesystem as from `docker export`. */
  async fromArchive(path: string): Promise<Image> {
    const names = await this.run('tar', '--force-local', '-tf', path, '--exclude=[!.]*/*', '--exclude=./*/*');
    if (/^(\.\/)?manifest\.json$/m.test(names)) return this.fromLayers(`docker-archive:${path}`);
    if (/^(\.\/)?oci-layout$/m.test(names)) return this.fromLayers(`oci-archive:${path}`);
    await mkdir(this.root);
    // The sandbox has a /dev of its own, and only root could make the image's.
    const options = [
      '--force-local',
      '--numeric-owner',
      '--anchored',
      '--exclude=dev/*',
      '--exclude=./dev/*',
    ];
    await this.run('tar', ...options, '-xpf', path, '-C', this.root);
    return imageAt(this.root);
  }

  async fromLayers(reference: string): Promise<Image> {
    const tools = imageTools();
    if (tools === undefined) throw new Error('that needs skopeo and umoci, or else apptainer, on PATH.');
    if (tools === 'apptainer') {
      // Only a SIF keeps the image's working directory and user.
      const sif = join(this.scratch, 'image.sif');
      await this.apptainer('build', '--disable-cache', '--mksquashfs-args', '-noD -noF', sif, reference);
      return this.fromSif(sif);
    }
    const layout = `${join(this.scratch, 'oci')}:image`;
    await this.run('skopeo', 'copy', '--quiet', '--dest-compress-level=1', reference, `oci:${layout}`);
    await this.run(
      'umoci',
      'raw',
      'unpack',
      ...(isRootless() ? ['--rootless'] : []),
      '--image',
      layout,
      this.root,
    );
    const described = await this.run('skopeo', 'inspect', '--config', `oci:${layout}`);
    return imageAt(
      this.root,
      z.object({ config: z.unknown().optional() }).parse(JSON.parse(described)).config,
    );
  }

  async fromSif(path: string): Promise<Image> {
    const objects = await this.apptainer('sif', 'list', path);
    await this.apptainer('build', '--sandbox', this.root, path).catch((error: unknown) => {
      // As root it wants every capability for this, and root in a container lacks some.
      const offset = /(\d+)-\d+\s*\|FS \(Squashfs\/\*System/.exec(objects)?.[1];
      if (offset === undefined || !messageOf(error).includes('Requesting capability set')) throw error;
      return this.run('unsquashfs', '-quiet', '-force', '-offset', offset, '-dest', this.root, path);
    });
    let config: unknown;
    for (const [, id = ''] of objects.matchAll(/^\s*(\d+)\s*\|.*JSON/gm)) {
      if ((await this.apptainer('sif', 'info', id, path)).includes('oci-config.json'))
        config = JSON.parse(await this.apptainer('sif', 'dump', id, path));
    }
    const image = imageAt(this.root, config);
    const confined = ['--contain', '--no-eval', '--no-privs', '--no-mount', 'home,cwd,hostfs,bind-paths'];
    const known = Object.entries(image.env).map(([name, value]) => `${name}=${value}`);
    // Script 10 is Apptainer's copy of the OCI variables, which garbles a "$". Scripts 90 and 91 are a definition file's.
    const shell = ['/usr/bin/env', '-i', ...known, 'bash', '-c', LIST_VARIABLES, config ? '9' : '19'];
    const listed = await this.apptainer('exec', ...confined, this.root, ...shell);
    return { ...image, env: { ...image.env, ...parseVariables(listed.split('\0')) } };
  }

  private apptainer(...args: string[]): Promise<string> {
    const program = findApptainer();
    if (program === undefined) throw new Error('that needs apptainer on PATH.');
    return this.run(program, '--quiet', ...args);
  }
}
