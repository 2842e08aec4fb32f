import { expect, test } from '@jest/globals';
import { noopMetricMeter } from '@temporalio/common';
import { DefaultLogger } from '@temporalio/worker';
import { compileWorkerOptions } from '@temporalio/worker/lib/worker-options';
import { OUTLASTS_A_FREEZE } from '../../../workers/host/pool';

test('the SDK still takes the undocumented option that lets a frozen worker wake', () => {
  const compiled = compileWorkerOptions(
    { taskQueue: 'q', ...OUTLASTS_A_FREEZE },
    new DefaultLogger(),
    noopMetricMeter,
  );
  expect(compiled.isolateExecutionTimeoutMs).toBe(86_400_000);
});
