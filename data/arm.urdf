<?xml version="1.0"?>
<!-- A three-joint arm: a vertical waist, then a shoulder and an elbow in one plane. The links are uniform rods. -->
<robot name="arm">
  <link name="base"/>
  <link name="column">
    <inertial>
      <origin xyz="0 0 0.15"/>
      <mass value="3"/>
      <inertia ixx="0.024" ixy="0" ixz="0" iyy="0.024" iyz="0" izz="0.004"/>
    </inertial>
  </link>
  <link name="upper_arm">
    <inertial>
      <origin xyz="0.2 0 0"/>
      <mass value="1.5"/>
      <inertia ixx="0.001" ixy="0" ixz="0" iyy="0.02" iyz="0" izz="0.02"/>
    </inertial>
  </link>
  <link name="forearm">
    <inertial>
      <origin xyz="0.15 0 0"/>
      <mass value="1"/>
      <inertia ixx="0.0005" ixy="0" ixz="0" iyy="0.0075" iyz="0" izz="0.0075"/>
    </inertial>
  </link>
  <link name="tool"/>
  <joint name="waist" type="continuous">
    <parent link="base"/>
    <child link="column"/>
    <axis xyz="0 0 1"/>
    <limit effort="20" velocity="4"/>
  </joint>
  <joint name="shoulder" type="revolute">
    <parent link="column"/>
    <child link="upper_arm"/>
    <origin xyz="0 0 0.3"/>
    <axis xyz="0 -1 0"/>
    <limit lower="-1.6" upper="3" effort="30" velocity="4"/>
  </joint>
  <joint name="elbow" type="revolute">
    <parent link="upper_arm"/>
    <child link="forearm"/>
    <origin xyz="0.4 0 0"/>
    <axis xyz="0 -1 0"/>
    <limit lower="-2.6" upper="2.6" effort="10" velocity="5"/>
  </joint>
  <joint name="tool_mount" type="fixed">
    <parent link="forearm"/>
    <child link="tool"/>
    <origin xyz="0.3 0 0"/>
  </joint>
</robot>
