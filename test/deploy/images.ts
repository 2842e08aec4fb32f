/**
 * Builds deploy/Dockerfile under .ci/with-cluster, where no public registry can be reached. Each image that the Dockerfile
 * or the chart names has a stand-in, with this machine's copy of the program at the same path.
 */
import { cpSync, mkdtempSync, readFileSync, realpathSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { parse } from 'yaml';
import { findProgram } from '../../system/programs';
import { ensureTemporalBinary } from '../../temporal/binary';
import { BASE_IMAGE } from '../support/base-image';
import { ROOT } from '../support/processes';
import { startNpmRegistry } from './npm-registry';
import { run } from './shell';

export const CHART = join(ROOT, 'deploy/chart');
const { TRIALFLOW_TEST_CLUSTER: CLUSTER = '', TRIALFLOW_TEST_REGISTRY: REGISTRY = '' } = process.env;
/** conda-forge's Go programs need it, though they use no library. */
const LOADER = process.arch === 'x64' ? '/lib64/ld-linux-x86-64.so.2' : '/lib/ld-linux-aarch64.so.1';
const WITH_LOADER = { [LOADER.slice(1)]: LOADER };

function need(name: string) {
  const found = findProgram(name);
  if (found === undefined) throw new Error(`${name} is not on PATH`);
  return realpathSync(found);
}

/** With Debian's own client, whose BuildKit needs no plug-in. */
const dockerBuild = (...args: string[]) =>
  run(['/usr/bin/docker', 'build', ...args], '', { DOCKER_BUILDKIT: '1' });

async function inScratch<T>(work: (dir: string) => Promise<T>) {
  const dir = mkdtempSync(join(CLUSTER, 'image-'));
  return work(dir).finally(() => rmSync(dir, { recursive: true }));
}

/** `files` maps paths in the image to paths here. The registry stands in for docker.io too. */
export const standIn = (name: string, files: Record<string, string>) =>
  inScratch(async (dir) => {
    const tar = join(dir, 'root.tar');
    for (const [inside, here] of Object.entries(files))
      await run(['tar', '-rhPf', tar, '--mode=a+rX', `--transform=s,.*,${inside},`, here]);
    return (await run([join(ROOT, '.ci/cluster'), 'push', CLUSTER, tar, name])).trim();
  });

const nodeImage = () =>
  inScratch(async (dir) => {
    cpSync(process.execPath, join(dir, 'root/usr/local/bin/node'));
    cpSync(need('tini'), join(dir, 'root/usr/bin/tini'));
    cpSync(join(need('npm'), '../..'), join(dir, 'root/usr/local/lib/npm'), { recursive: true });
    cpSync('/etc/ssl/certs/ca-certificates.crt', join(dir, 'root/etc/ssl/certs/ca-certificates.crt'));
    await run(['ln', '-s', '../lib/npm/bin/npm-cli.js', join(dir, 'root/usr/local/bin/npm')]);
    writeFileSync(join(dir, 'Dockerfile'), `FROM ${BASE_IMAGE}\nCOPY root /\n`);
    await dockerBuild('--tag=node:stand-in', dir);
    return 'node:stand-in';
  });

const temporalImage = async (name: string) =>
  standIn(name, { 'usr/local/bin/temporal': await ensureTemporalBinary(console.error), ...WITH_LOADER });

/** By their build arguments. Without a buildctl on PATH, the image gets one that only fails. */
const TOOLS = {
  kubernetes: async () => ({
    BUILDKIT_IMAGE: await standIn('buildkit:stand-in', {
      'usr/bin/buildctl': findProgram('buildctl') ?? '/bin/false',
    }),
  }),
  docker: async () => ({
    TEMPORAL_IMAGE: await temporalImage('temporal:stand-in'),
    DOCKER_IMAGE: await standIn('docker:stand-in', {
      'usr/local/bin/docker': need('docker'),
      'usr/local/libexec/docker/cli-plugins/docker-compose': need('docker-compose'),
    }),
  }),
};

/** Builds a checkout as it is, and gives the image's name in the engine. */
export async function buildImage(target: keyof typeof TOOLS, checkout = ROOT) {
  const name = `${REGISTRY}/trialflow:${target}`;
  const npm = await startNpmRegistry();
  try {
    const [BASE_IMAGE, MICROMAMBA_IMAGE, tools] = await Promise.all([
      nodeImage(),
      standIn('micromamba:stand-in', { 'bin/micromamba': need('micromamba') }),
      TOOLS[target](),
    ]);
    // The engine may have an older one of the same name.
    for (const image of [MICROMAMBA_IMAGE, ...Object.values(tools)]) await run(['docker', 'pull', image]);
    const args = Object.entries({ BASE_IMAGE, MICROMAMBA_IMAGE, ...tools, NPM_CONFIG_REGISTRY: npm.url });
    await dockerBuild(
      ...['--network=host', `--target=${target}`, `--tag=${name}`],
      ...args.map(([key, value]) => `--build-arg=${key}=${value}`),
      ...['--file', join(checkout, 'deploy/Dockerfile'), checkout],
    );
    return name;
  } finally {
    npm.close();
  }
}

/** Builds and pushes trialflow's image, and gives the chart's `image` values for it. */
export async function pushImage(checkout = ROOT) {
  const name = await buildImage('kubernetes', checkout);
  const [digest] = /sha256:\w{64}/.exec(await run(['docker', 'push', name])) ?? [];
  return { repository: `${REGISTRY}/trialflow`, tag: `kubernetes@${digest}` };
}

/** Pushes the servers of the self-contained mode, under the names that the chart has for them. */
export async function pushServers() {
  const { temporalImage: temporal, storeImage } = parse(
    readFileSync(join(CHART, 'values.yaml'), 'utf8'),
  ).selfContained;
  const tools = Object.fromEntries(['sh', 'grep', 'wget'].map((name) => [`bin/${name}`, need('busybox')]));
  await Promise.all([
    temporalImage(temporal),
    standIn(storeImage, { 'usr/bin/weed': need('weed'), ...tools, ...WITH_LOADER }),
  ]);
}
