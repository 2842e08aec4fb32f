import Docker from 'dockerode';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdirSync, mkdtempSync, realpathSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { createProvider } from '../../activities/sandbox/providers';
import { messageOf } from '../../core/errors';
import { BASE_IMAGE } from './base-image';
import { CLUSTER } from './kubernetes';
import { isInSet } from './sandboxes';
import { tempDir } from './tasks';

async function whyNoDocker() {
  let docker;
  try {
    docker = new Docker();
    await docker.ping({ abortSignal: AbortSignal.timeout(10_000) });
  } catch (error) {
    return `Docker cannot be reached (${messageOf(error)})`;
  }
  const image = docker.getImage(BASE_IMAGE);
  try {
    await image.inspect().catch(async () => {
      console.error(`\nPulling ${BASE_IMAGE}…`);
      await text(await docker.pull(BASE_IMAGE));
      await image.inspect();
    });
  } catch (error) {
    return `Docker cannot pull ${BASE_IMAGE} (${messageOf(error).trim()})`;
  }
}

/** The back ends without an engine take the base image as a folder: the one in TRIALFLOW_IMAGES_DIR, else Docker's. */
async function whyNoFolder(noDocker) {
  const name = BASE_IMAGE.replace(':', '_');
  if (existsSync(join(process.env.TRIALFLOW_IMAGES_DIR ?? '/nowhere', name))) return;
  if (noDocker) return `TRIALFLOW_IMAGES_DIR has no folder ${name}, and there is no Docker to export one`;
  const imagesDir = tempDir();
  mkdirSync(join(imagesDir, name));
  const container = await new Docker().createContainer({ Image: BASE_IMAGE, Cmd: ['true'] });
  try {
    const tar = spawn('tar', [
      '--numeric-owner',
      '--anchored',
      '--exclude=dev/*',
      '-xpC',
      join(imagesDir, name),
    ]);
    await Promise.all([pipeline(await container.export(), tar.stdin), once(tar, 'exit')]);
  } finally {
    await container.remove();
  }
  process.env.TRIALFLOW_IMAGES_DIR = imagesDir;
}

const whyNot = (kind) =>
  createProvider(kind, { hostId: 'test', dataDir: tempDir(), pidsLimit: 1 })
    .check()
    .then(() => undefined, messageOf);

async function whyNotOthers(docker) {
  return {
    docker,
    bubblewrap: (await whyNot('bubblewrap')) ?? (await whyNoFolder(docker)),
    apptainer: (await whyNot('apptainer')) ?? (await whyNoFolder(docker)),
    swerex:
      docker ??
      (process.env.TRIALFLOW_SWEREX_DIR ? await whyNot('swerex') : 'TRIALFLOW_SWEREX_DIR is not set'),
  };
}

export default async function setUp() {
  process.env.TRIALFLOW_TEST_TMP = realpathSync(mkdtempSync(join(tmpdir(), 'trialflow-test-')));
  const docker = await whyNoDocker();
  const kubernetes = CLUSTER ? undefined : 'there is no test cluster; .ci/with-cluster starts one';
  const missing = {
    ...(isInSet('kubernetes') && { kubernetes }),
    ...(isInSet('docker') && (await whyNotOthers(docker))),
  };
  const reason = Object.values(missing).find(Boolean);
  if (reason !== undefined && process.env.TRIALFLOW_TEST_NO_SKIP === '1')
    throw new Error(`TRIALFLOW_TEST_NO_SKIP=1 forbids skipping tests, but: ${reason}`);
  process.env.TRIALFLOW_TEST_MISSING = JSON.stringify(missing);
}
