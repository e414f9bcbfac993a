import pytest

from gangline.model.errors import InvalidError
from gangline.offline.simulation.alibaba import TraceNode, TracePod, read_nodes, read_pods

HEADER = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time\n"
PODS = HEADER + "a,12000,16384,1,460,V100|T4,5,65\nb,500,100,0,0,,7,\n"


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(PODS.encode(), id="as published"),
        pytest.param(PODS.replace("\n", "\r\n").encode("utf-8-sig"), id="from Windows"),
        pytest.param(PODS.replace(",", "\t").encode("utf-16"), id="as Unicode text"),
        pytest.param(("Pods\n\n" + PODS + ",,,\n").encode(), id="with a title and empty rows"),
        pytest.param(PODS.replace("cpu_milli", " CPU Milli").encode(), id="with a typed header"),
        pytest.param(PODS.replace(",", ";").replace("12000", "12 000,00").encode(), id="French"),
        pytest.param(PODS.replace("12000", "1.2E+04").encode(), id="in scientific notation"),
    ],
)
def test_a_table_of_pods_reads_the_same_however_it_was_saved(data):
    assert read_pods(data, "pods.csv") == [
        TracePod("a", 12000, 16384, 1, 460, ("T4", "V100"), 5, 60),
        TracePod("b", 500, 100, 0, 0, (), 7, None),
    ]


def test_the_later_columns_are_optional():
    data = b"sn,cpu_milli,memory_mib,gpu\nn,64000,1024,2\n"
    assert read_nodes(data, "nodes.csv") == [TraceNode("n", 64000, 1024, 2, "")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name,cpu\na,1\n", "pods.csv: has no header row with the columns name, cpu_milli"),
        (HEADER + "a,12.000,1,1,1\n", "line 2: cpu_milli: '12.000' can be read in two ways"),
        (HEADER + "a,1,1,1,1001\n", "line 2: gpu_milli: '1001' is not a whole number"),
        (HEADER + "Total,1,1,1,1\n", "line 2: name: 'Total' is not a name"),
        (HEADER + "a,1,1,1\n", "line 2: gpu_milli: '' is not a whole number"),
        (HEADER + "a,1,1,1,1\na,1,1,1,1\n", "line 3: name: 'a' appears twice"),
        (HEADER + "a,1,1,1,1,,9,8\n", "line 2: deletion_time: is before"),
        (HEADER + "a,1,1,1,1,,1,2,3\n", "line 2: has more than the header's 8 columns"),
    ],
)
def test_a_bad_table_names_its_line_and_column(text, words):
    with pytest.raises(InvalidError, match=words):
        read_pods(text.encode(), "pods.csv")
