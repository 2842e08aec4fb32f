/** SWE-bench's test report, read against the task's own lists. */
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import { countTests } from '../../../core/credit/utility';
import { InputError } from '../../../core/errors';
import type { Verdict } from '../../../core/outcome';
import { decodeText, parseInput, parseJson } from '../../../core/parse';
import { nullIfMissing } from '../../../system/files';

export const MAX_REPORT_BYTES = 32 * 2 ** 20;

// The dataset holds these lists as JSON text.
const names = z.preprocess(
  (value) => (typeof value === 'string' ? parseJson(value, 'a test list in tests/config.json') : value),
  z.array(z.string()).optional(),
);
const configSchema = z.object({
  instance_id: z.string().optional(),
  FAIL_TO_PASS: names,
  fail_to_pass: names,
  PASS_TO_PASS: names,
  pass_to_pass: names,
});

const group = z.object({ success: z.array(z.string()) });
const reportSchema = z.object({
  resolved: z.boolean(),
  tests_status: z.object({ FAIL_TO_PASS: group, PASS_TO_PASS: group.default({ success: [] }) }),
});

/** A report is either the verdict itself or a map from instance id to it. */
function unwrap(report: Record<string, unknown>, instanceId: string | undefined): unknown {
  if ('resolved' in report) return report;
  const [only, ...others] = Object.keys(report);
  const key = instanceId ?? (others.length === 0 ? only : undefined);
  if (key === undefined || !(key in report))
    throw new InputError(`report.json has no verdict for ${instanceId ?? 'one instance'}`);
  return report[key];
}

/** Never inferred from the reward: without both files there are no counts. */
export async function testCounts(testsDir: string, report: Buffer | null): Promise<Verdict['tests']> {
  const read = <S extends z.ZodType>(schema: S, bytes: Buffer, what: string): z.output<S> =>
    parseInput(schema, parseJson(decodeText(bytes), what), what);
  try {
    const configBytes = await readFile(join(testsDir, 'config.json')).catch(nullIfMissing);
    if (!configBytes)
      return {
        missing:
          'the task has no tests/config.json; ask for utility "reward" instead (--credit-utility reward)',
      };
    const config = read(configSchema, configBytes, 'tests/config.json');
    const expected = {
      failToPass: config.FAIL_TO_PASS ?? config.fail_to_pass ?? [],
      passToPass: config.PASS_TO_PASS ?? config.pass_to_pass ?? [],
    };
    if (expected.failToPass.length === 0) return { missing: 'tests/config.json has no FAIL_TO_PASS tests' };
    if (!report) return { missing: 'the verifier wrote no report.json' };
    if (report.length > MAX_REPORT_BYTES) return { missing: 'report.json is larger than 32 MiB' };

    const verdict = unwrap(
      read(z.record(z.string(), z.unknown()), report, 'report.json'),
      config.instance_id,
    );
    const { resolved, tests_status } = parseInput(reportSchema, verdict, 'report.json');
    return countTests(
      expected,
      { failToPass: tests_status.FAIL_TO_PASS.success, passToPass: tests_status.PASS_TO_PASS.success },
      resolved,
    );
  } catch (error) {
    if (error instanceof InputError) return { missing: error.message };
    throw error;
  }
}
