import { Worker } from '@temporalio/worker';
import { readFile, stat } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { z } from 'zod';
import { listDir } from '../../system/files';
import { InputError, messageOf } from '../../core/errors';
import { decodeText, parseJson } from '../../core/parse';
import { createLogger } from '../../system/log';
import { installRuntime, workflowBundle } from '../../workers/host/runtime';
import { plain } from '../../reports/text';

const HOW_TO_EXPORT = 'Export one with: temporal workflow show --workflow-id ID --output json';

async function filesIn(path: string): Promise<string[]> {
  const found = await stat(path).catch(() => undefined);
  const files = found?.isDirectory()
    ? listDir(path)
        .filter((name) => name.endsWith('.json'))
        .sort()
        .map((name) => join(path, name))
    : [path];
  if (!found || files.length === 0) throw new InputError(`There is no history at ${path}. ${HOW_TO_EXPORT}`);
  return files;
}

const historySchema = z.object({
  events: z.tuple(
    [z.object({ workflowExecutionStartedEventAttributes: z.object({ workflowId: z.string().optional() }) })],
    z.unknown(),
  ),
});

async function replay(file: string): Promise<void> {
  const history = parseJson(decodeText(await readFile(file)), 'it');
  const started = historySchema.safeParse(history).data?.events[0].workflowExecutionStartedEventAttributes;
  if (!started) throw new InputError(`it is not a workflow history. ${HOW_TO_EXPORT}`);
  // A workflow derives its children's ids from its own, which old servers leave out of the history.
  const workflowId = started.workflowId ?? basename(file, '.json');
  await Worker.runReplayHistory({ workflowBundle: workflowBundle() }, history, workflowId);
}

export async function main(paths: string[]): Promise<number> {
  const files = (await Promise.all(paths.map(filesIn))).flat();
  installRuntime(createLogger('silent'));
  let failures = 0;
  for (const file of files) {
    try {
      await replay(file);
      console.log(`ok      ${file}`);
    } catch (error) {
      failures++;
      console.log(plain(`FAILED  ${file}: ${messageOf(error)}`));
    }
  }
  return failures > 0 ? 1 : 0;
}
